//! Quantized types, against the `gguf` Python package.

use engine::weights::WeightType;
use engine::weights::packed::{Layout, STRIP};

const COLUMNS: usize = 8192;

fn quantized_types() -> impl Iterator<Item = WeightType> {
    WeightType::ALL.into_iter().filter(|kind| kind.is_quantized())
}

/// Those of fixtures/generate_types.py.
fn arbitrary_bytes(count: usize) -> Vec<u8> {
    let mut state = 1u64;
    let next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    };
    std::iter::repeat_with(next).take(count).collect()
}

/// Of a strip whose rows `decode` gives. All NaNs count alike.
fn digest(decode: impl Fn(usize, &mut [f32])) -> u64 {
    let mut values = vec![0.0; STRIP * COLUMNS];
    for (row, values) in values.chunks_mut(COLUMNS).enumerate() {
        decode(row, values);
    }
    let bits = values.iter().map(|value| if value.is_nan() { 1 } else { value.to_bits() });
    bits.fold(0u64, |sum, bits| sum.wrapping_mul(1_000_003).wrapping_add(bits.into()))
}

#[test]
fn every_type_decodes_as_gguf_does_before_and_after_packing() {
    let digests: serde_json::Value = serde_json::from_str(include_str!("../fixtures/types.json")).unwrap();
    for kind in quantized_types() {
        let row_bytes = kind.row_bytes(COLUMNS).unwrap();
        let file = arbitrary_bytes(STRIP * row_bytes);
        let rows = std::array::from_fn(|row| &file[row * row_bytes..][..row_bytes]);
        assert_eq!(digest(|row, out| kind.decode(rows[row], out)), digests[kind.name()], "{kind:?}");

        let layout = Layout::new(kind, COLUMNS);
        let mut strip = vec![0x15; layout.strip_bytes()];
        layout.pack(&rows, &mut strip);
        assert_eq!(digest(|row, out| layout.decode_row(&strip, row, out)), digests[kind.name()], "{kind:?}, packed");
    }
}

#[test]
fn every_type_stays_near_its_size_in_the_file() {
    for kind in quantized_types() {
        let most_percent = if kind.codebook_cells().is_some() || kind == WeightType::Mxfp4 { 108 } else { 104 };
        for columns in (1..=20).map(|blocks| blocks * kind.file_block().0) {
            let packed = Layout::new(kind, columns).strip_bytes();
            let file = STRIP * kind.row_bytes(columns).unwrap();
            assert!(100 * packed <= most_percent * file, "{kind:?}, {columns} columns: {packed} bytes for {file}");
        }
    }
}
