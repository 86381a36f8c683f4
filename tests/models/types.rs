//! Quantized types, against the `gguf` Python package.

use engine::weights::WeightType;
use engine::weights::packed::Layout;

#[test]
fn every_type_decodes_as_gguf_does_before_and_after_packing() {
    let cases: serde_json::Value = serde_json::from_str(include_str!("../fixtures/types.json")).unwrap();
    for kind in WeightType::ALL.into_iter().filter(|kind| kind.is_quantized()) {
        let hex = cases[kind.name()]["row"].as_str().unwrap();
        let row: Vec<u8> = (0..hex.len() / 2).map(|at| u8::from_str_radix(&hex[2 * at..][..2], 16).unwrap()).collect();
        let digest = |values: &[f32]| {
            values.iter().fold(0u64, |sum, x| sum.wrapping_mul(1_000_003).wrapping_add(x.to_bits().into()))
        };
        let mut values = [0.0; 512];
        kind.decode(&row, &mut values);
        assert_eq!(digest(&values), cases[kind.name()]["digest"], "{kind:?}");

        let (layout, others) = (Layout::new(kind, 512), vec![0x15; row.len()]);
        let mut strip = vec![0; layout.strip_bytes()];
        layout.pack(&std::array::from_fn(|lane| if lane == 21 { &row[..] } else { &others[..] }), &mut strip);
        values.fill(0.0);
        layout.decode_row(&strip, 21, &mut values);
        assert_eq!(digest(&values), cases[kind.name()]["digest"], "{kind:?}, packed");
        assert!(strip.len() as f64 <= 1.04 * 32.0 * row.len() as f64, "{kind:?} stays about its size in the file");
    }
}
