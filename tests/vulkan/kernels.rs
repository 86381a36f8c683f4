//! Every op against the plain reference, bit for bit.

use engine::backend::vulkan;
use engine::backend::vulkan::probe::{Case, calculate_on_first};
use half::f16;
use testkit::checks::{self, Check, Pair};
use testkit::lavapipe::Lavapipe;
use testkit::{Reference, gpu_checks, request_checks};

fn run(check: Check) {
    let _lavapipe = Lavapipe::take();
    let subject = &mut vulkan::open_first().unwrap();
    let trusted = &mut Reference::default();
    check(&mut Pair { subject, trusted, same_floats: true }).unwrap();
}

macro_rules! tests {
    ($($name:ident = $check:expr,)*) => {$(
        #[test]
        fn $name() {
            run($check);
        }
    )*};
}

tests! {
    products_equal_the_reference = checks::products,
    every_quantized_type_equals_the_reference_in_each_shader = |pair| {
        checks::quantized_types(pair)?;
        gpu_checks::with_each_variant(pair, checks::quantized_types)
    },
    attention_equals_the_reference = checks::attention,
    batching_and_pauses_change_no_bit = checks::invariance,
    sharing_a_prefix_changes_no_bit = checks::shared_prefixes,
    sampling_equals_a_sort = checks::sampling,
    non_finite_logits_pick_nothing = checks::non_finite_logits,
    attention_options_equal_the_reference = checks::attention_options,
    layer_inputs_equal_the_reference = checks::layer_inputs,
    the_delta_rule_equals_the_reference = checks::delta_net,
    experts_equal_the_reference = checks::experts,
    mixtures_equal_the_reference = checks::mixtures,
    convolutions_equal_the_reference = checks::convolution,
    adapters_equal_the_reference = request_checks::adapters,
    pools_equal_the_reference = request_checks::pooling,
    mixed_types_equal_the_reference = gpu_checks::mixed_types,
    every_product_shape_gives_the_same_bits = gpu_checks::product_shapes,
    many_heads_equal_the_reference = gpu_checks::many_heads,
    unusual_programs_equal_the_reference = gpu_checks::unusual_programs,
    f16_weights_take_large_activations = gpu_checks::large_activations,
    a_later_nan_spares_earlier_rows = gpu_checks::later_nan,
    a_large_vocabulary_samples_like_a_sort = gpu_checks::large_vocabulary,
}

/// Against the processor's own instructions. The shaders' functions use integers, so they keep even subnormals.
#[test]
fn division_and_the_square_root_are_correctly_rounded() {
    let _lavapipe = Lavapipe::take();
    let mut rng = fastrand::Rng::with_seed(1);
    let special =
        [0.0, -0.0, 1.0, 3.0, f32::INFINITY, f32::NAN, f32::MAX, f32::MIN_POSITIVE, 1e-45, 1.0 - f32::EPSILON / 2.0];
    let mut cases: Vec<Case> = special.iter().flat_map(|&a| special.map(|b| Case::new(a, b, 0.0))).collect();
    for half in 0..1 << 19 {
        let mut any = || f32::from_bits(rng.u32(..));
        // The second kind has nearly exact results, which are the hardest to round.
        let a = any();
        let b = any();
        let short = f32::from_bits(any().to_bits() & 0xffff_f000);
        let near = |x: f32| f32::from_bits(x.to_bits().wrapping_add(half % 3).wrapping_sub(1));
        cases.extend([Case::new(a, b, f32::from_bits(half)), Case::new(near(short * short), short, 0.0)]);
    }
    calculate_on_first(&mut cases).unwrap();
    for case in cases {
        let widened = f16::from_bits(case.c.to_bits() as u16).to_f32();
        for (got, expected) in
            [(case.quotient, case.a / case.b), (case.root, case.a.abs().sqrt()), (case.widened, widened)]
        {
            assert!(
                got.to_bits() == expected.to_bits() || (got.is_nan() && expected.is_nan()),
                "{case:?}: not {expected:e}"
            );
        }
    }
}
