//! Workloads of real text, where what the model says decides the speed. Each compares two kinds of reply in turn.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use engine::Chat;
use engine::{Constraint, Finish, Prompt, Request, Sampling, Speculation};
use serde_json::json;

use super::{Bench, Measurement, Round, Timer};

const REPLY_TOKENS: usize = 192;

/// A user's message, and how its reply is sampled.
pub struct Task {
    message: &'static str,
    sampling: Sampling,
}

pub const EDIT: Task = Task { message: CODE, sampling: Sampling::GREEDY };
/// Sampled, as a greedy story soon repeats itself.
pub const STORY: Task = Task { message: TALE, sampling: Sampling::new(1.0, 0, 1.0, 0.0) };

const CODE: &str = r#"Rename the function `restock` to `refill` in this code. Reply with the whole code.

```python
class Shop:
    def __init__(self, owner, coins):
        self.owner = owner
        self.coins = coins
        self.shelves = {}

    def restock(self, item, count, price):
        cost = count * price // 2
        if cost > self.coins:
            raise ValueError(f"{self.owner} cannot afford {count} of {item}")
        self.coins -= cost
        held, _ = self.shelves.get(item, (0, price))
        self.shelves[item] = (held + count, price)

    def sell(self, item, buyer):
        held, price = self.shelves.get(item, (0, 0))
        if held == 0 or buyer.coins < price:
            return False
        buyer.coins -= price
        buyer.pack.append(item)
        self.coins += price
        self.shelves[item] = (held - 1, price)
        if held == 1:
            self.restock(item, 5, price)
        return True
```"#;

const TALE: &str = "Tell a long story about a lighthouse keeper who finds a strange boat.";
const CHARACTER: &str = "Describe a blacksmith for a fantasy game as JSON, with a name, a long history and a motto.";

fn request(timer: &Timer, message: &str) -> Request {
    let chat = Chat { messages: vec![json!({"role": "user", "content": message})], ..Chat::default() };
    let prompt = if timer.engine.info().has_chat_template { Prompt::Chat(chat) } else { Prompt::Text(message.into()) };
    Request {
        max_tokens: Some(REPLY_TOKENS),
        sampling: Sampling::GREEDY,
        ignore_eos: true,
        speculation: Some(Speculation::Off),
        ..Request::new(prompt)
    }
}

struct TimedReply {
    /// In tokens a second, after the first.
    rate: f64,
    tokens: Vec<u32>,
}

fn run(timer: &Timer, request: &Request) -> Result<TimedReply> {
    timer.engine.submit(request.clone())?;
    while timer.engine.step(timer.budget)? > 0 {}
    let done = timer.engine.poll_completed().expect("it has ended");
    if let Finish::Failed(error) = done.finish {
        return Err(error.into());
    }
    let time = Duration::from_micros(done.timings.total_us - done.timings.first_token_us);
    Ok(TimedReply { rate: (done.tokens.len() - 1) as f64 / time.as_secs_f64(), tokens: done.tokens })
}

/// Made-up words, of which every tenth follows a common one. Like a real list, they start as many other words do.
fn made_up_phrases(count: usize) -> Vec<String> {
    const STARTS: [&str; 10] = ["sh", "ba", "li", "co", "da", "st", "wa", "fu", "as", "ho"];
    const COMMON_WORDS: [&str; 5] = ["the", "a", "his", "to", "in"];
    let phrase = |index: usize| {
        let word = format!("{}{}{}q", STARTS[index / 100 % 10], STARTS[index / 10 % 10], STARTS[index % 10]);
        if index.is_multiple_of(10) { format!("{} {word}", COMMON_WORDS[index / 10 % 5]) } else { word }
    };
    (0..count).map(phrase).collect()
}

impl Bench {
    /// First with a list that the reply never meets, and then with very common words in it.
    pub(super) fn measure_filter(&self, timer: &Timer) -> Result<Measurement> {
        const COMMON: &str = "the of and a to in is was he that it his with as for had on at by but";
        let Task { message, sampling } = STORY;
        let free = Request { sampling, seed: Some(1), ..request(timer, message) };
        let share_of_free_rate = |banned_phrases| -> Result<(f64, Round)> {
            let filtered = Request { banned_phrases, ..free.clone() };
            let ([free, filtered], round) =
                self.compare(timer, || Ok([run(timer, &free)?.rate, run(timer, &filtered)?.rate]))?;
            Ok((100.0 * filtered / free, round))
        };
        let (unmet, round) = share_of_free_rate(made_up_phrases(1000))?;
        let common = COMMON.split(' ').map(String::from);
        let (met, _) = share_of_free_rate(common.chain(made_up_phrases(980)).collect())?;
        let figures = format!("{unmet:.1}% of a free reply's rate; {met:.1}% with 20 very common words banned");
        Ok(Measurement { figures, round })
    }

    /// The pair of figures with the median ratio. The two run back to back, so the machine's drift cancels.
    pub(super) fn compare(&self, timer: &Timer, round: impl Fn() -> Result<[f64; 2]>) -> Result<([f64; 2], Round)> {
        if timer.traces {
            timer.engine.start_trace()?;
        }
        let start = Instant::now();
        let mut pairs = (0..self.rounds.get()).map(|_| round()).collect::<Result<Vec<_>>>()?;
        pairs.sort_by(|[a, b], [c, d]| (b / a).total_cmp(&(d / c)));
        let round = Round { time: start.elapsed(), steps: Vec::new(), spans: timer.engine.stop_trace()? };
        Ok((pairs[(pairs.len() - 1) / 2], round))
    }

    /// By the engine's draft model if it has one, and otherwise by lookup.
    pub(super) fn measure_speculation(&self, timer: &Timer, Task { message, sampling }: Task) -> Result<Measurement> {
        let before = timer.engine.stats();
        let speculation = if before.draft_model_bytes > 0 { Speculation::Draft } else { Speculation::Lookup };
        let plain = Request { sampling, seed: Some(1), ..request(timer, message) };
        let drafted = Request { speculation: Some(speculation), ..plain.clone() };
        let ([plain, drafted], round) = self.compare(timer, || {
            let plain = run(timer, &plain)?;
            let drafted = run(timer, &drafted)?;
            ensure!(drafted.tokens == plain.tokens, "speculation has changed the reply");
            Ok([plain.rate, drafted.rate])
        })?;
        let after = timer.engine.stats();
        let rounds = u64::from(self.rounds.get());
        let guesses = (after.draft_tokens - before.draft_tokens) / rounds;
        let right = (after.draft_tokens_accepted - before.draft_tokens_accepted) / rounds;
        let gain = drafted / plain;
        let figures = format!("{drafted:.1} tokens/s, {gain:.2}x plain decoding; {right} of {guesses} guesses right");
        Ok(Measurement { figures, round })
    }

    pub(super) fn measure_constraint(&self, timer: &Timer) -> Result<Measurement> {
        let text = |least: usize| json!({"type": "string", "minLength": least});
        let schema = json!({
            "type": "object",
            "properties": {"name": text(1), "age": {"type": "integer"}, "history": text(400), "motto": text(1)},
            "required": ["name", "age", "history", "motto"],
            "additionalProperties": false,
        });
        let free = request(timer, CHARACTER);
        let held = Request { constraint: Some(Constraint::JsonSchema(schema.to_string())), ..free.clone() };
        let before = timer.engine.stats().forced_tokens;
        let ([free, held], round) = self.compare(timer, || {
            let held = run(timer, &held)?;
            Ok([run(timer, &Request { max_tokens: Some(held.tokens.len()), ..free.clone() })?.rate, held.rate])
        })?;
        let forced = (timer.engine.stats().forced_tokens - before) / u64::from(self.rounds.get());
        let share = 100.0 * held / free;
        let figures = format!("{held:.1} tokens/s, {share:.0}% of a free reply's rate; {forced} tokens forced");
        Ok(Measurement { figures, round })
    }
}
