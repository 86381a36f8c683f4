//! Results against the reference, as an Ampere card and as a Turing card would compute them.

use engine::backend::cpu::{Cpu, InstructionSet};
use engine::backend::cuda;
use testkit::checks::{self, Check, Pair};
use testkit::stand_in::StandIn;
use testkit::{Reference, gpu_checks, request_checks};

fn run(check: Check, compute_capability: u64) {
    let stand_in = StandIn::take();
    stand_in.change(|settings| settings.compute_capability = compute_capability);
    let subject = &mut cuda::open_first().unwrap();
    let trusted = &mut Reference::default();
    check(&mut Pair { subject, trusted, same_floats: false }).unwrap();
}

macro_rules! tests {
    ($compute_capability:literal: $($name:ident = $check:path,)*) => {$(
        #[test]
        fn $name() {
            run($check, $compute_capability);
        }
    )*};
}

tests! { 86:
    products_match_the_reference = checks::products,
    attention_matches_the_reference = checks::attention,
    batching_and_pauses_change_no_bit = checks::invariance,
    sharing_a_prefix_changes_no_bit = checks::shared_prefixes,
    sampling_matches_a_sort = checks::sampling,
    non_finite_logits_pick_nothing = checks::non_finite_logits,
    attention_options_match_the_reference = checks::attention_options,
    layer_inputs_match_the_reference = checks::layer_inputs,
    the_delta_rule_matches_the_reference = checks::delta_net,
    experts_match_the_reference = checks::experts,
    mixtures_match_the_reference = checks::mixtures,
    convolutions_match_the_reference = checks::convolution,
    adapters_match_the_reference = request_checks::adapters,
    pools_match_the_reference = request_checks::pooling,
    mixed_types_match_the_reference = gpu_checks::mixed_types,
    every_product_shape_gives_the_same_bits = gpu_checks::product_shapes,
    many_heads_match_the_reference = gpu_checks::many_heads,
    unusual_programs_match_the_reference = gpu_checks::unusual_programs,
    f16_weights_take_large_activations = gpu_checks::large_activations,
    a_later_nan_spares_earlier_rows = gpu_checks::later_nan,
    a_large_vocabulary_samples_like_a_sort = gpu_checks::large_vocabulary,
}

tests! { 75:
    turing_products_agree = checks::products,
    turing_quantized_types_agree = checks::quantized_types,
    turing_heads_agree = gpu_checks::many_heads,
}

#[test]
fn quantized_products_equal_the_cpu_back_end_bit_for_bit() {
    let _stand_in = StandIn::take();
    let subject = &mut cuda::open_first().unwrap();
    let trusted = &mut Cpu::new(InstructionSet::available()[0], 2).unwrap();
    checks::products(&mut Pair { subject, trusted, same_floats: false }).unwrap();
    gpu_checks::with_each_variant(&mut Pair { subject, trusted, same_floats: false }, checks::quantized_types).unwrap();
}

/// `gpu-check` trusts the CPU back end, which must therefore pass the checks that compare a GPU with it.
#[test]
fn the_cpu_back_end_passes_the_checks_for_gpus() {
    let subject = &mut Cpu::new(InstructionSet::available()[0], 2).unwrap();
    let trusted = &mut Reference::default();
    for (name, check) in gpu_checks::ALL {
        check(&mut Pair { subject, trusted, same_floats: false }).unwrap_or_else(|error| panic!("{name}: {error}"));
    }
}
