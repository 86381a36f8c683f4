//! The oracle: a reply depends on its request alone. Each one is run again by itself, in whole passes, on a second
//! engine with default options and an empty cache, and must come out the same bit for bit.

use engine::{AdapterChoice, AdapterId, Completion, Engine, ErrorKind, Finish, Request};

use crate::setup::Setup;
use crate::world::{Ended, Record, replies};

pub fn compare_all(setup: &Setup, ended: &[Ended]) {
    let engine = Engine::create(&setup.solo_options(), &mut |_| true).unwrap();
    let adapters: Vec<_> = setup.adapters.iter().map(|path| engine.load_adapter(path.as_path()).unwrap()).collect();
    for Ended { record, completion } in ended {
        if completion.finish.is_complete() {
            assert_eq!(replies(completion).count(), record.request.n, "the replies of {:?}", completion.id);
        }
        for (index, reply) in replies(completion).enumerate() {
            let name = format!("reply {index} of {:?}", completion.id);
            let was_cut = match &reply.finish {
                Finish::Cancelled | Finish::Deadline => true,
                Finish::Failed(error) => error.kind == ErrorKind::OutOfMemory,
                Finish::EndToken
                | Finish::StopString
                | Finish::MaxTokens
                | Finish::ContextFull
                | Finish::SchemaMismatch
                | Finish::Done => false,
            };
            if was_cut && reply.tokens.is_empty() && reply.prompt_logprobs.is_empty() {
                assert!(reply.text.is_empty() && reply.embedding.is_empty() && reply.scores.is_empty(), "{name}");
                assert!(reply.relevance.is_empty(), "{name}");
                continue;
            }
            let alone = run_alone(&engine, solo_request(record, index, &adapters));
            if was_cut {
                assert_is_start(reply, &alone, &record.request, &name);
            } else {
                assert_is_same(reply, &alone, &name);
            }
        }
    }
}

/// One reply, without any field that may change only its timing.
fn solo_request(record: &Record, index: usize, adapters: &[AdapterId]) -> Request {
    let whole = record.whole.clone();
    let same_adapter = |(choice, index): (AdapterChoice, usize)| AdapterChoice { id: adapters[index], ..choice };
    Request {
        n: 1,
        seed: whole.seed.map(|seed| seed + index as u64),
        adapter: whole.adapter.zip(record.adapter).map(same_adapter),
        priority: 0,
        deadline_us: None,
        pin: false,
        stream: false,
        stream_reasoning: false,
        stream_tool_calls: false,
        speculation: None,
        ..whole
    }
}

fn run_alone(engine: &Engine, request: Request) -> Completion {
    engine.clear_cache().unwrap();
    engine.submit(request).unwrap();
    while engine.step(None).unwrap() > 0 {}
    engine.poll_completed().unwrap()
}

fn assert_is_same(got: &Completion, alone: &Completion, name: &str) {
    // `Debug` prints floats exactly, and tells 0 from -0.
    macro_rules! compare {
        ($($field:ident)+) => {$(
            let field = stringify!($field);
            assert_eq!(format!("{:?}", got.$field), format!("{:?}", alone.$field), "{field} of {name} and its solo run");
        )+};
    }
    compare!(
        finish prompt_tokens tokens text reasoning logprobs top_logprobs prompt_logprobs tool_calls embedding scores
        relevance dropped_messages prompt_top_logprobs
    );
}

fn assert_is_start(got: &Completion, alone: &Completion, request: &Request, name: &str) {
    macro_rules! compare {
        ($($field:ident)+) => {$(
            let part = &got.$field;
            let whole = &alone.$field;
            let field = stringify!($field);
            assert!(whole.starts_with(part), "{field} of {name}: {part:?} does not start its solo run's {whole:?}");
        )+};
    }
    compare!(prompt_tokens tokens logprobs top_logprobs prompt_logprobs prompt_top_logprobs);
    // A cut releases what might have become a stop string or a call, and may split a character.
    if request.stop.is_empty() && request.tools.is_none() {
        let whole_characters = got.text.trim_end_matches(char::REPLACEMENT_CHARACTER);
        assert!(alone.text.starts_with(whole_characters), "{name}: {:?} does not start {:?}", got.text, alone.text);
    }
}
