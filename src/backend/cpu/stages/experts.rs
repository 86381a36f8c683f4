//! A mixture of experts. Routes are sorted by expert into *slots*, which are the rows of the experts' products, so
//! that each expert's weights are read once however many rows chose it.

use std::ops::Range;

use super::{Context, StageRunner};
use crate::backend::cpu::kernels::product::Lanes;
use crate::backend::cpu::kernels::{gates, math};
use crate::backend::cpu::memory::run;
use crate::backend::cpu::scratch::{Workspace, padded};
use crate::backend::cpu::side_scratch::{Route, SlotRun};
use crate::backend::cpu::simd::{Simd, with_simd};
use crate::model::{Expert, Gating, MixtureOfExperts, Norm, Routing, Shared, Vector};
use crate::weights::packed::STRIP;

/// The most slots in a task. Experts are small, and seldom get more in a pass.
const RUN_SLOTS: usize = 48;
/// Strips of the down projection in a task: it has so few columns that one strip would be too little work.
const DOWN_STRIPS: usize = 4;

type RunTask<'a> = dyn Fn(&mut Workspace, usize, usize, Range<usize>) + Sync + 'a;

impl Context<'_> {
    pub(super) fn route(&self, routing: &Routing, runner: &mut StageRunner) -> bool {
        let Routing { experts, chosen, .. } = *routing;
        let [biases, scales] = [routing.biases, routing.scales].map(|vector| vector.map(|vector| self.vector(vector)));
        self.each_row(runner, &|own, row| {
            let scores = self.side(0, experts, row);
            let best = &mut [0; Expert::MAX_CHOSEN][..chosen];
            let work = &mut own.heads.all_mut()[..2 * padded(experts)];
            // SAFETY: this task owns the row.
            let routes = unsafe { self.scratch.side.routes.write(run(row * chosen, chosen)) };
            with_simd!(self.set, |s| {
                let weights = gates::choose_experts(s, routing, scores, biases, best, work);
                for (route, &expert) in routes.iter_mut().zip(&*best) {
                    let weight = weights[expert] * scales.map_or(1.0, |scales| scales[expert]);
                    *route = Route { expert: expert as u32, weight, slot: 0 };
                }
            });
        })
    }

    pub(super) fn sort_routes(&self, experts: usize, chosen: usize, runner: &mut StageRunner) -> bool {
        let side = &self.scratch.side;
        let slots = self.rows * chosen;
        runner.run(1, &|_, _| {
            // SAFETY: the stage has this one task.
            let (routes, firsts, runs, run_count) = unsafe {
                let firsts = side.first_slots.write(0..experts + 1);
                (side.routes.write(0..slots), firsts, side.runs.write(0..slots), &mut side.run_count.write(0..1)[0])
            };
            firsts.fill(0);
            for route in routes.iter_mut() {
                route.slot = firsts[route.expert as usize + 1];
                firsts[route.expert as usize + 1] += 1;
            }
            *run_count = 0;
            for expert in 0..experts {
                firsts[expert + 1] += firsts[expert];
                for first in (firsts[expert]..firsts[expert + 1]).step_by(RUN_SLOTS) {
                    let end = firsts[expert + 1].min(first + RUN_SLOTS as u32);
                    runs[*run_count] = SlotRun { expert: expert as u32, first, end };
                    *run_count += 1;
                }
            }
            for route in routes.iter_mut() {
                route.slot += firsts[route.expert as usize];
            }
        })
    }

    pub(super) fn experts(&self, mixture: &MixtureOfExperts, stage: usize, runner: &mut StageRunner) -> Option<bool> {
        let by_slot = Context { rows: self.rows * self.scratch.side.chosen, ..*self };
        Some(match stage {
            0 => self.scatter_inputs(&by_slot, mixture.norm, &mixture.experts[0], runner),
            1 => by_slot.experts_gate_up(mixture, runner),
            2 => by_slot.finish_inputs(&self.scratch.hidden, &mixture.experts[0].down, runner),
            3 => by_slot.experts_down(mixture, runner),
            4 => self.add_expert_outputs(mixture.shared, runner),
            _ => return None,
        })
    }

    fn routes(&self, row: usize) -> &[Route] {
        let side = &self.scratch.side;
        // SAFETY: routes were written by the op before.
        unsafe { side.routes.read(run(row * side.chosen, side.chosen)) }
    }

    /// Gives `work` an expert, one of `units` parts of its rows, and a run of its slots.
    fn each_run(&self, units: usize, runner: &mut StageRunner, work: &RunTask) -> bool {
        // SAFETY: runs were written by the op before.
        let runs = unsafe { self.scratch.side.runs.read(0..self.scratch.side.run_count.read(0..1)[0]) };
        runner.run(runs.len() * units, &|own, task| {
            let SlotRun { expert, first, end } = runs[task / units];
            work(own, expert as usize, task % units, first as usize..end as usize);
        })
    }

    fn scatter_inputs(&self, by_slot: &Self, norm: Norm, expert: &Expert, runner: &mut StageRunner) -> bool {
        self.each_row(runner, &|own, row| {
            let values = self.normalized_row(own, norm, row);
            for route in self.routes(row) {
                // SAFETY: this task owns the row's slots.
                unsafe { by_slot.store_inputs(&[expert.gate, expert.up], route.slot as usize, values) };
            }
        })
    }

    fn experts_gate_up(
        &self,
        MixtureOfExperts { experts, gating, .. }: &MixtureOfExperts,
        runner: &mut StageRunner,
    ) -> bool {
        self.each_run(experts[0].gate.rows.div_ceil(STRIP), runner, &|own, expert, strip, slots| {
            let Expert { gate, up, down } = &experts[expert];
            let gating = match gating {
                Gating::Plain(activation) => {
                    return self.gate_up_strip(own, [gate, up], *activation, down, strip, slots);
                }
                Gating::Clamped(gating) => gating,
            };
            let (gates, ups) = own.totals.all_mut()[..2 * slots.len()].split_at_mut(slots.len());
            for (matrix, biases, totals) in [(gate, gating.gate_biases, &mut *gates), (up, gating.up_biases, &mut *ups)]
            {
                self.multiply(&self.scratch.inputs, matrix, strip, slots.start, totals);
                self.add_expert_biases(biases, expert * padded(matrix.rows) + strip * STRIP, totals);
            }
            with_simd!(self.set, |s| {
                gates::clamped_gate(s, gating, gates.as_flattened_mut(), ups.as_flattened());
                for (slot, values) in slots.zip(gates) {
                    // SAFETY: a strip's outputs are one block, and this task owns it for these slots.
                    unsafe { self.scratch.hidden.store(s, down.kind.input_type(), self.rows, slot, strip, values) };
                }
            });
        })
    }

    /// Adds the strip of `biases` that starts at `first` to each total.
    fn add_expert_biases(&self, biases: Vector, first: usize, totals: &mut [Lanes]) {
        let biases = &self.vector(biases)[run(first, STRIP)];
        with_simd!(self.set, |_s| for total in totals {
            math::add(total, biases);
        });
    }

    fn experts_down(
        &self,
        MixtureOfExperts { experts, gating, .. }: &MixtureOfExperts,
        runner: &mut StageRunner,
    ) -> bool {
        let strips = experts[0].down.rows.div_ceil(STRIP);
        self.each_run(strips.div_ceil(DOWN_STRIPS), runner, &|own, expert, unit, slots| {
            let totals = &mut own.totals.all_mut()[..slots.len()];
            for strip in unit * DOWN_STRIPS..strips.min((unit + 1) * DOWN_STRIPS) {
                self.multiply(&self.scratch.hidden, &experts[expert].down, strip, slots.start, totals);
                if let Gating::Clamped(gating) = gating {
                    self.add_expert_biases(gating.down_biases, (expert * strips + strip) * STRIP, totals);
                }
                for (slot, total) in slots.clone().zip(&*totals) {
                    // SAFETY: this task owns these strips of these slots.
                    unsafe { self.scratch.side.expert_outputs.write(run(self.row(slot).start + strip * STRIP, STRIP)) }
                        .copy_from_slice(total);
                }
            }
        })
    }

    fn add_expert_outputs(&self, shared: Option<Shared>, runner: &mut StageRunner) -> bool {
        self.each_row(runner, &|own, row| {
            let sum = &mut own.row.all_mut()[..self.row(row).len()];
            sum.fill(0.0);
            with_simd!(self.set, |s| {
                for route in self.routes(row) {
                    // SAFETY: this stage does not write the experts' outputs.
                    let output = unsafe { self.scratch.side.expert_outputs.read(self.row(route.slot as usize)) };
                    add_weighted(s, sum, s.splat(route.weight), output);
                }
                if let Some(shared) = shared {
                    self.add_shared_expert(s, shared, row, sum);
                }
                // SAFETY: this task owns the row.
                math::add(unsafe { self.scratch.residual.write(self.row(row)) }, sum);
            });
        })
    }

    #[inline(always)]
    fn add_shared_expert<S: Simd>(&self, s: S, shared: Shared, row: usize, sum: &mut [f32]) {
        // SAFETY: the calling task owns the row.
        let output = unsafe { self.scratch.branch.write(self.row(row)) };
        match shared {
            Shared::Plain => math::add(sum, output),
            Shared::Gated => add_weighted(s, sum, gates::sigmoid(s, s.splat(self.side(1, 1, row)[0])), output),
            Shared::Normalized { shared_norm, routed_norm, sum_norm } => {
                math::rms_norm(s, self.norm(shared_norm), output);
                math::rms_norm(s, self.norm(routed_norm), sum);
                math::add(sum, output);
                math::rms_norm(s, self.norm(sum_norm), sum);
            }
        }
    }
}

/// `sum += weight * row`.
#[inline(always)]
fn add_weighted<S: Simd>(s: S, sum: &mut [f32], weight: S::F, row: &[f32]) {
    for (sum, x) in math::vectors_mut(sum).iter_mut().zip(math::vectors(row)) {
        *sum = s.to_array(s.fma(weight, s.load(x), s.load(sum)));
    }
}
