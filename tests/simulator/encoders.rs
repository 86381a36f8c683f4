//! Seeds whose model is an encoder or a reranker. They make the same calls, but for turns and adapters.

use engine::{Embedding, Pooling, Prompt, Request, Speculation};
use fastrand::Rng;
use testkit::tiny_encoder::{self, TinyEncoder};

use crate::requests::{Form, draw_base, draw_words};
use crate::setup::{Setup, one_of};
use crate::world::Journal;

/// Successive seeds take the models in turn.
pub fn replace_model(setup: &mut Setup, seed: u64, rng: &mut Rng, journal: &Journal) {
    let name = tiny_encoder::NAMES[seed as usize % tiny_encoder::NAMES.len()];
    let model = tiny_encoder::get(name);
    let path = setup.folder.path().join("encoder");
    model.write(&path);
    setup.options.model = path.into();
    setup.options.draft_model = None;
    setup.options.speculation = Speculation::Off;
    setup.options.context_tokens = one_of(rng, &[Some(24), Some(96), None]);
    setup.adapters.clear();
    setup.encoder = Some(model);
    journal.note(format!("{name} takes the model's place, with context_tokens {:?}", setup.options.context_tokens));
}

/// Some are too long, and fail in the same way in their solo runs.
pub fn draw_request(setup: &Setup, model: &TinyEncoder, rng: &mut Rng) -> Request {
    let base = Request { pin: false, truncate: rng.bool(), ..draw_base(setup, Form::Raw, rng) };
    if model.query.is_none() {
        let pooling = one_of(rng, &[Pooling::Mean, Pooling::First, Pooling::Last]);
        return Request { embedding: Some(Embedding { pooling, normalize: rng.bool() }), ..base };
    }
    let most_chars = setup.size.prompt_tokens / 2;
    let documents = (0..rng.usize(1..7)).map(|_| draw_words(most_chars, rng)).collect();
    Request { prompt: Prompt::Text(draw_words(most_chars, rng)), documents, ..base }
}
