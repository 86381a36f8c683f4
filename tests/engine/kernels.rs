use engine::backend::cpu::{Cpu, InstructionSet};
use testkit::Reference;
use testkit::checks::{self, Check, Pair};

fn on_every_instruction_set(check: Check) {
    // Arm is emulated, which is slow. There the portable set, which is last, has only to give the recorded digests.
    let mut sets = InstructionSet::available();
    if cfg!(target_arch = "aarch64") && sets.len() > 1 {
        sets.pop();
    }
    for (index, set) in sets.into_iter().enumerate() {
        let mut cpu = Cpu::new(set, 1 + (index + 1) % 3).unwrap();
        let mut pair = Pair { subject: &mut cpu, trusted: &mut Reference::default(), same_floats: true };
        check(&mut pair).unwrap_or_else(|error| panic!("{}: {error}", set.name()));
    }
}

macro_rules! tests {
    ($($name:ident: $check:ident),*) => {$(
        #[test]
        fn $name() {
            on_every_instruction_set(checks::$check);
        }
    )*};
}

tests! {
    products_equal_the_reference: products,
    every_quantized_type_equals_the_reference: quantized_types,
    attention_equals_the_reference: attention,
    rows_do_not_depend_on_their_batch: invariance,
    shared_pages_change_nothing: shared_prefixes,
    sampling_equals_a_full_sort: sampling,
    gates_shared_caches_and_partial_rotation_equal_the_reference: attention_options,
    layer_inputs_equal_the_reference: layer_inputs,
    delta_net_equals_the_reference: delta_net,
    experts_equal_the_reference: experts,
    mixtures_equal_the_reference: mixtures,
    convolutions_equal_the_reference: convolution,
    nan_fails_only_its_own_row: non_finite_logits
}

#[test]
fn adapters_mix_in_one_batch() {
    on_every_instruction_set(testkit::request_checks::adapters);
}

#[test]
fn pools_do_not_depend_on_chunks() {
    on_every_instruction_set(testkit::request_checks::pooling);
}
