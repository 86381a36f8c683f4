//! The ways in which the back end can be made to run a pass. All must give the same bits.

use std::any::Any;
use std::time::Instant;

use engine::Device;
use engine::backend::cuda::{Loads, Variants};
use engine::backend::gpu::Gpu;
use engine::backend::{Backend, Tuning};
use engine::model::Program;
use engine::pool::SharedPool;
use engine::system::default_threads;
use testkit::Rig;

use crate::card;

pub struct Way {
    pub name: String,
    /// One of [`Backend::variants`], which combine variants to keep the self-test short.
    listed: Option<usize>,
    variants: Option<Variants>,
}

impl Way {
    /// The back end's own choice comes first.
    pub fn all(backend: &dyn Backend) -> Vec<Self> {
        let none = Variants::default();
        let alone = [
            ("no variant", none),
            ("late prefetch", Variants { loads: Loads::LatePrefetch, ..none }),
            ("staged loads", Variants { loads: Loads::Staged, ..none }),
            ("sliced columns", Variants { slices_columns: true, ..none }),
            ("early start", Variants { starts_early: true, ..none }),
        ];
        let mut ways = vec![Self { name: "as chosen".into(), listed: None, variants: None }];
        if card::target().device == Device::Cuda {
            ways.extend(alone.map(|(name, variants)| Self {
                name: name.into(),
                listed: None,
                variants: Some(variants),
            }));
        }
        for (index, variant) in backend.variants().into_iter().enumerate() {
            ways.push(Self { name: variant.name, listed: Some(index), variants: None });
        }
        ways
    }

    pub fn is_forced(&self) -> bool {
        self.listed.is_some() || self.variants.is_some()
    }

    pub fn take(&self, rig: &mut Rig) {
        rig.backend.force_variant(self.listed);
        if self.variants.is_some() {
            gpu_of(rig).force_tuning(self.variants.map(Variants::tuning));
        }
    }
}

pub fn gpu_of<'a>(rig: &'a mut Rig) -> &'a mut Gpu {
    (&mut *rig.backend as &mut dyn Any).downcast_mut().expect("the rig was given a GPU")
}

/// The card as an engine has it for this program, after the trial of variants.
pub fn open_tuned(program: &Program) -> engine::Result<Gpu> {
    let mut gpu = card::open()?;
    let pool = SharedPool::new(default_threads())?;
    let free_bytes = gpu.available_bytes()?;
    let began = Instant::now();
    gpu.tune(program, &pool, free_bytes)?;
    let milliseconds = 1e3 * began.elapsed().as_secs_f64();
    let chosen = match card::target().device {
        Device::Cuda => format!("{:?}", Variants::from(gpu.tuning())),
        _ if gpu.tuning() == Tuning::default() => "packed dots".into(),
        _ => "cooperative matrices".into(),
    };
    println!("The trial takes {milliseconds:.0} ms and chooses {chosen}");
    Ok(gpu)
}
