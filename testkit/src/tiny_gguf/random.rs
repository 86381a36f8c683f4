//! A model that is wide enough for every weight type.

use engine::backend::self_test::{random_matrix, random_values};
use engine::model::{Matrix, TensorId};
use engine::weights::WeightType;
use serde_json::json;

use super::Gguf;

const WIDTH: usize = 256;
const KV_WIDTH: usize = 64;
const VOCABULARY: usize = 336;

impl Gguf {
    /// A Llama of one layer, with seeded random matrices of this type.
    pub fn random(kind: WeightType) -> Self {
        let config = json!({
            "max_position_embeddings": 512, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1,
            "num_attention_heads": 4, "num_key_value_heads": 1, "rms_norm_eps": 0.001,
        });
        let mut gguf = Self::with_common_keys("llama", &config);
        let mut rng = fastrand::Rng::with_seed(1);
        for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"] {
            let values = random_values(WIDTH, 1.0, 0.5, &mut rng);
            gguf.add_tensor(&format!("{name}.weight"), &[WIDTH], WeightType::F32, &values);
        }
        for (name, rows) in [
            ("token_embd", VOCABULARY),
            ("blk.0.attn_q", WIDTH),
            ("blk.0.attn_k", KV_WIDTH),
            ("blk.0.attn_v", KV_WIDTH),
            ("blk.0.attn_output", WIDTH),
            ("blk.0.ffn_gate", WIDTH),
            ("blk.0.ffn_up", WIDTH),
            ("blk.0.ffn_down", WIDTH),
        ] {
            let data = random_matrix(Matrix { id: TensorId(0), kind, rows, columns: WIDTH }, &mut rng);
            let bytes = data.bytes.read_all().expect("they are in memory");
            gguf.add_encoded(&format!("{name}.weight"), &[rows, WIDTH], kind, bytes);
        }
        gguf
    }
}
