//! One reply through a real engine: stepped without a limit, once a frame with a budget, and in the background.

use std::error::Error;
use std::time::{Duration, Instant};

use engine::backend::self_test::random_matrix;
use engine::model::{Matrix, TensorId};
use engine::weights::WeightType;
use engine::{Completion, Constraint, Engine, Finish, Options, Request, Source, Speculation};
use serde_json::Value;
use testkit::checks::Outcome;
use testkit::host::{request, tokens};
use testkit::tiny_gguf::Gguf;

use crate::subjects::{Sizes, Subject};

const FRAME: Duration = Duration::from_micros(16_667);
const BUDGET: Duration = Duration::from_millis(4);
const DUTY_PERCENTS: [u32; 2] = [10, 50];

struct Reply {
    tokens: Vec<u32>,
    seconds: f64,
    /// Of those, the card's own.
    busy_seconds: f64,
    steps: u32,
    longest_step: Duration,
}

pub fn measure(subject: &Subject, sizes: &Sizes) -> Outcome {
    println!("{} sampled tokens, on random Q4_0 weights in the shape of {}", sizes.reply, subject.title);
    let mut options = Options::new(Source::memory(llama_file(subject)?));
    options.device = crate::card::target().device;
    options.device_index = crate::card::target().index;
    options.slots = 4;
    options.chunk_tokens = Some(sizes.chunk);
    let plain = Request { logprobs: false, speculation: Some(Speculation::Off), ..request(tokens(1, 1), sizes.reply) };
    let guided = Request { constraint: Some(Constraint::Regex("[a-z]*".into())), ..plain.clone() };

    let engine = Engine::create(&options, &mut |_| true)?;
    // The first reply also builds the graphs.
    step_through(&engine, &plain, None)?;
    let unlimited = step_through(&engine, &plain, None)?;
    let rate = |reply: &Reply| sizes.reply as f64 / reply.seconds;
    println!("{:24}{:9.0} tokens/s", "no budget", rate(&unlimited));

    for (name, request) in [("a frame loop", &plain), ("the same, with a grammar", &guided)] {
        let expected = step_through(&engine, request, None)?;
        let reply = step_through(&engine, request, Some(BUDGET))?;
        require_same(name, &reply, &expected)?;
        let share = 100.0 * expected.busy_seconds / (reply.steps * BUDGET).as_secs_f64();
        println!(
            "{name:24}{:9.0} tokens/s  {share:.0}% of what {BUDGET:?} a frame could make (goal: 85%); \
             the longest step held the host for {} us",
            rate(&reply),
            reply.longest_step.as_micros()
        );
    }
    drop(engine);

    for percent in DUTY_PERCENTS {
        let name = format!("background, {percent}% duty");
        let options = Options { background_duty_percent: Some(percent), ..options.clone() };
        let reply = await_in_background(&Engine::create(&options, &mut |_| true)?, &plain)?;
        require_same(&name, &reply, &unlimited)?;
        let share = 100.0 * reply.busy_seconds / reply.seconds;
        let least = percent * 8 / 10;
        let most = percent * 12 / 10;
        println!("{name:24}{:9.0} tokens/s  the card is {share:.0}% busy (goal: {least} to {most}%)", rate(&reply));
    }
    Ok(())
}

fn require_same(name: &str, reply: &Reply, expected: &Reply) -> Outcome {
    if reply.tokens == expected.tokens { Ok(()) } else { Err(format!("{name} changes the reply").into()) }
}

/// With a budget, it steps once a frame.
fn step_through(engine: &Engine, request: &Request, budget: Option<Duration>) -> Result<Reply, Box<dyn Error>> {
    let began = Start { time: Instant::now(), busy: engine.device_busy()? };
    engine.submit(request.clone())?;
    let mut steps = 0;
    let mut longest_step = Duration::ZERO;
    loop {
        if let Some(completion) = engine.poll_completed() {
            return Ok(Reply { steps, longest_step, ..reply_of(engine, completion, &began)? });
        }
        let frame_began = Instant::now();
        engine.step(budget)?;
        steps += 1;
        longest_step = longest_step.max(frame_began.elapsed());
        if budget.is_some() {
            std::thread::sleep(FRAME.saturating_sub(frame_began.elapsed()));
        }
    }
}

fn await_in_background(engine: &Engine, request: &Request) -> Result<Reply, Box<dyn Error>> {
    let began = Start { time: Instant::now(), busy: engine.device_busy()? };
    engine.submit(request.clone())?;
    loop {
        if let Some(completion) = engine.poll_completed() {
            return reply_of(engine, completion, &began);
        }
        engine.wait(Duration::from_secs(1));
    }
}

struct Start {
    time: Instant,
    busy: Duration,
}

fn reply_of(engine: &Engine, completion: Completion, began: &Start) -> Result<Reply, Box<dyn Error>> {
    if completion.finish != Finish::MaxTokens {
        return Err(format!("the reply ended with {:?}", completion.finish).into());
    }
    let seconds = began.time.elapsed().as_secs_f64();
    let busy_seconds = (engine.device_busy()? - began.busy).as_secs_f64();
    Ok(Reply { tokens: completion.tokens, seconds, busy_seconds, steps: 0, longest_step: Duration::ZERO })
}

/// A GGUF file of a dense subject. Its tokenizer is the tiny models', filled up with made-up words.
fn llama_file(subject: &Subject) -> engine::Result<Vec<u8>> {
    let Subject { layers, width, hidden, vocabulary, heads, .. } = *subject;
    let mut file = Gguf::new("llama", WeightType::F32);
    let settings = [
        ("block_count", layers),
        ("embedding_length", width),
        ("feed_forward_length", hidden),
        ("attention.head_count", heads.query),
        ("attention.head_count_kv", heads.kv),
        ("attention.key_length", heads.size),
    ];
    for (key, value) in settings {
        file.set(&format!("llama.{key}"), value);
    }
    let word =
        |id: usize| -> String { (0..5).map(|place| (b'a' + (id / 26usize.pow(place) % 26) as u8) as char).collect() };
    let mut fill = |key: &str, entry: &dyn Fn(usize) -> Value| {
        let list = file.keys.get_mut(key).and_then(Value::as_array_mut).expect("the tiny tokenizer has this list");
        list.extend((list.len()..vocabulary).map(entry));
    };
    fill("tokenizer.ggml.tokens", &|id| word(id).into());
    fill("tokenizer.ggml.token_type", &|_| 1.into());
    fill("tokenizer.ggml.scores", &|_| 0.0.into());

    let queries = heads.query * heads.size;
    let keys = heads.kv * heads.size;
    let in_layer = [
        ("attn_q", queries, width),
        ("attn_k", keys, width),
        ("attn_v", keys, width),
        ("attn_output", width, queries),
        ("ffn_gate", hidden, width),
        ("ffn_up", hidden, width),
        ("ffn_down", width, hidden),
    ];
    let mut norms = vec!["output_norm".to_owned()];
    let mut matrices = vec![("token_embd".to_owned(), vocabulary, width)];
    for layer in 0..layers {
        norms.extend(["attn_norm", "ffn_norm"].map(|name| format!("blk.{layer}.{name}")));
        matrices.extend(in_layer.map(|(name, rows, columns)| (format!("blk.{layer}.{name}"), rows, columns)));
    }
    file.tensors.clear();
    for name in norms {
        file.add_tensor(&format!("{name}.weight"), &[width], WeightType::F32, &vec![1.0; width]);
    }
    let mut rng = fastrand::Rng::with_seed(1);
    for (name, rows, columns) in matrices {
        let data = random_matrix(Matrix { id: TensorId(0), kind: WeightType::Q4_0, rows, columns }, &mut rng);
        file.add_encoded(&format!("{name}.weight"), &[rows, columns], data.kind, data.bytes.read_all()?);
    }
    Ok(file.to_bytes())
}
