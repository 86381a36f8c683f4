//! Samplers against their definitions, worked out here from the model's logits.

use engine::backend::cpu::{Cpu, InstructionSet};
use engine::model::KvType;
use engine::weights::WeightType;
use engine::{Engine, Finish, Options, Penalties, Request, Sampling};
use serde_json::json;
use testkit::host::{Host, assert_same, folder, request, tokens};
use testkit::tiny_gguf::Gguf;
use testkit::{Rig, tiny};

/// The logits after each of `tokens`, straight from a back end.
fn logits_after_each(host: &Host, tokens: &[u32]) -> Vec<Vec<f64>> {
    let model = engine::model::load(folder(&host.options), None).unwrap();
    let mut cpu = Cpu::new(InstructionSet::available()[0], 1).unwrap();
    let mut rig = Rig::new(&mut cpu, &model.program, &model.tensors, KvType::F16).unwrap();
    let rows = rig.run_sequence(0, tokens, 64).unwrap();
    rows.into_iter().map(|row| row.logits.into_iter().map(f64::from).collect()).collect()
}

fn ranked(logits: &[f64]) -> Vec<usize> {
    let mut tokens: Vec<usize> = (0..logits.len()).collect();
    tokens.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    tokens
}

fn softmax(logits: &[f64]) -> Vec<f64> {
    let total: f64 = logits.iter().map(|logit| logit.exp()).sum();
    logits.iter().map(|logit| logit.exp() / total).collect()
}

#[test]
fn sampled_frequencies_match_the_distribution_that_transformers_gives() {
    const DRAWS: u64 = 40 * 128;
    let (host, reference) = (Host::new("llama-odd", |_| ()), tiny::get("llama-odd"));
    let (position, logits) = &reference.logits[0];
    let digits = host.tokenize("0123456789", Default::default()).unwrap();
    for (temperature, top_k, top_p, min_p, is_digit) in
        [(1.0, 0, 1.0, 0.0, false), (0.6, 12, 1.0, 0.0, false), (1.5, 0, 0.5, 0.2, false), (2.0, 6, 1.0, 0.0, true)]
    {
        let score = |(token, &logit): (u32, &f32)| match is_digit && !digits.contains(&token) {
            true => f64::NEG_INFINITY,
            false => (f64::from(logit) + if token == digits[3] { 2.0 } else { 0.0 }) / f64::from(temperature),
        };
        let mut scores: Vec<f64> = (0..).zip(logits).map(score).collect();
        let order = ranked(&scores);
        order
            .iter()
            .skip(if top_k > 0 { top_k as usize } else { usize::MAX })
            .for_each(|&token| scores[token] = f64::NEG_INFINITY);
        let chances = softmax(&scores);
        let mut before = 0.0;
        for &token in &order {
            if before >= f64::from(top_p) || chances[token] < f64::from(min_p) * chances[order[0]] {
                scores[token] = f64::NEG_INFINITY;
            }
            before += chances[token];
        }

        let batch = |seed| Request {
            sampling: Sampling::new(temperature, top_k, top_p, min_p),
            constraint: is_digit.then(|| engine::Constraint::Regex("[0-9]+".into())),
            logit_bias: vec![(digits[3], 2.0)],
            seed: Some(seed),
            n: 128,
            ..request(reference.tokens[..=*position].to_vec(), 1)
        };
        let mut counts = vec![0.0; scores.len()];
        for done in host.run_all(&(0..DRAWS).step_by(128).map(batch).collect::<Vec<_>>()) {
            done.others.iter().chain([&done]).for_each(|reply| counts[reply.tokens[0] as usize] += 1.0);
        }
        // Pearson's test, with the rare tokens in one cell.
        let mut cells = Vec::new();
        let mut rare = (0.0, 0.0);
        for (count, expected) in
            counts.into_iter().zip(softmax(&scores).into_iter().map(|chance| chance * DRAWS as f64))
        {
            assert!(expected > 0.0 || count == 0.0, "a token that was filtered out was drawn");
            if expected >= 5.0 { cells.push((count, expected)) } else { rare = (rare.0 + count, rare.1 + expected) }
        }
        cells.extend((rare.1 > 0.0).then_some(rare));
        let statistic: f64 = cells.iter().map(|(count, expected)| (count - expected).powi(2) / expected).sum();
        let freedom = (cells.len() - 1) as f64;
        assert!(
            freedom >= 3.0 && statistic < freedom + 4.0 * (2.0 * freedom).sqrt(),
            "{statistic} on {freedom} degrees"
        );
    }
}

#[test]
fn each_penalty_follows_its_definition() {
    let host = Host::new("llama", |_| ());
    let prompt = [tokens(6, 1), vec![70, 71, 72, 70, 71]].concat();
    let (plain, few) = (Penalties { window: 24, ..Penalties::default() }, [70, 71, 72, 73].map(|token| (token, 12.0)));
    let mut replies = Vec::new();
    for (repetition, penalties) in [
        (1.0, plain.clone()),
        (3.0, plain.clone()),
        (1.0, Penalties { presence: 3.0, ..plain.clone() }),
        (1.0, Penalties { frequency: 1.5, ..plain.clone() }),
        (1.0, Penalties { dry_multiplier: 0.8, ..plain.clone() }),
        (
            1.0,
            Penalties {
                dry_multiplier: 0.8,
                dry_breakers: vec![host.detokenize(&[71], false).unwrap()],
                ..plain.clone()
            },
        ),
    ] {
        let sampling = Sampling { repetition_penalty: Some(repetition), ..Sampling::GREEDY };
        let asked =
            Request { sampling, penalties: penalties.clone(), logit_bias: few.into(), ..request(prompt.clone(), 80) };
        let all = [prompt.clone(), host.run(&asked).tokens].concat();
        let is_breaker = |token: u32| {
            let text = host.detokenize(&[token], false).unwrap();
            text.is_empty() || penalties.dry_breakers.iter().any(|breaker| text.contains(breaker))
        };
        for (len, logits) in (1..all.len()).zip(logits_after_each(&host, &all)).skip(prompt.len() - 1) {
            let start = len.saturating_sub(24);
            let window = &all[len.saturating_sub(24)..len];
            let score = |(token, mut logit): (u32, f64)| {
                if window.contains(&token) {
                    logit = if logit > 0.0 { logit / f64::from(repetition) } else { logit * f64::from(repetition) };
                }
                let uses = all[start.max(prompt.len())..len].iter().filter(|&&used| used == token).count() as f32;
                let repeats = |&n: &usize| {
                    let longer = [&window[window.len() - n..], &[token]].concat();
                    window.windows(n + 1).any(|earlier| earlier == longer)
                        && !longer.iter().any(|&token| is_breaker(token))
                };
                let dry = (2..window.len())
                    .rfind(repeats)
                    .map_or(0.0, |n| penalties.dry_multiplier * 1.75f32.powi(n as i32 - 2));
                let bias = if (70..74).contains(&token) { 12.0 } else { 0.0 };
                logit + f64::from(bias - penalties.presence * uses.min(1.0) - penalties.frequency * uses - dry)
            };
            assert_eq!(
                all[len] as usize,
                ranked(&(0..).zip(logits).map(score).collect::<Vec<_>>())[0],
                "{penalties:?}"
            );
        }
        assert!(!replies.contains(&all), "it changes the reply: {repetition} {penalties:?}");
        replies.push(all);
    }
}

#[test]
fn a_scored_prompt_has_the_likeliest_tokens_at_each_place() {
    let (host, prompt) = (Host::new("llama", |_| ()), tokens(8, 1));
    let logits = logits_after_each(&host, &prompt);
    let got = host.run(&Request { top_logprobs: 3, prompt_logprobs: true, ..request(prompt, 0) });
    assert_eq!(got.prompt_top_logprobs.len(), 7);
    for (row, logits) in got.prompt_top_logprobs.iter().zip(&logits) {
        assert!(row.iter().map(|top| top.token as usize).eq(ranked(logits)[..3].iter().copied()));
        assert!((f64::from(row[0].logprob) - softmax(logits)[row[0].token as usize].ln()).abs() < 1e-4);
    }
}

#[test]
fn top_logprobs_are_the_models_own_whatever_is_banned() {
    let (host, prompt) = (Host::new("llama", |_| ()), tokens(8, 1));
    let logits = logits_after_each(&host, &prompt).pop().unwrap();
    let order = ranked(&logits);
    let chances = softmax(&logits);
    let logit_bias = vec![(order[0] as u32, f32::NEG_INFINITY)];
    let got = host.run(&Request { top_logprobs: 20, logit_bias, sampling: Sampling::GREEDY, ..request(prompt, 3) });
    assert_eq!(
        (got.top_logprobs.len(), got.tokens[0] as usize, got.logprobs[0]),
        (3, order[1], got.top_logprobs[0][1].logprob)
    );
    assert!(got.top_logprobs[0].iter().map(|top| top.token as usize).eq(order[..20].iter().copied()));
    assert!(
        got.top_logprobs[0].iter().all(|top| (f64::from(top.logprob) - chances[top.token as usize].ln()).abs() < 1e-4)
    );
}

#[test]
fn min_tokens_holds_back_the_end() {
    let host = Host::new("llama", |_| ());
    for min_tokens in [0, 1, 9] {
        let eager = Request {
            logit_bias: vec![(tiny::END_TOKEN, f32::INFINITY)],
            ignore_eos: false,
            ..request(tokens(4, 1), 50)
        };
        let got = host.run(&Request { min_tokens, ..eager });
        assert_eq!((got.finish, got.tokens.len()), (Finish::EndToken, min_tokens + 1));
    }
}

#[test]
fn defaults_come_from_the_models_own_files() {
    let with_config = |config| {
        Host::new("llama", |options| tiny::write_json(&folder(options).join("generation_config.json"), &config))
    };
    let host =
        with_config(json!({"temperature": 0.5, "top_k": 20, "top_p": 7, "min_p": null, "repetition_penalty": 1.5}));
    let own =
        Sampling { temperature: Some(0.5), top_k: Some(20), repetition_penalty: Some(1.5), ..Sampling::default() };
    assert_eq!(host.info().sampling, own);
    let with = |sampling| Request { sampling, ..request(tokens(4, 1), 40) };
    let hot = |sampling| with(Sampling { temperature: Some(2.0), ..sampling });
    let got = host.run_all(&[with(Sampling::default()), hot(Sampling::default())]);
    assert_same(&got, &Host::new("llama", |_| ()).run_all(&[with(own), hot(own)]));
    assert_eq!(with_config(json!({"do_sample": false})).info().sampling.temperature, Some(0.0));

    let mut file = Gguf::new("llama", WeightType::Q8_0);
    file.set("general.sampling.temp", 0.5f32);
    file.set("general.sampling.top_k", 20u32);
    file.set("general.sampling.penalty_repeat", 1.5f32);
    let path = folder(&host.options).join("model.gguf");
    file.write(&path);
    assert_eq!(
        Engine::create(&Options { model: path.into(), ..host.options.clone() }, &mut |_| true).unwrap().info().sampling,
        own
    );
}

#[test]
fn settings_out_of_range_are_refused_by_name() {
    let (host, good) = (Host::new("llama", |_| ()), request(tokens(4, 1), 4));
    let penalties = |penalties| Request { penalties, ..good.clone() };
    for (request, words) in [
        (
            Request { sampling: Sampling { repetition_penalty: Some(0.0), ..good.sampling }, ..good.clone() },
            "repetition_penalty",
        ),
        (penalties(Penalties { presence: f32::NAN, ..Penalties::default() }), "presence_penalty"),
        (penalties(Penalties { window: 5000, ..Penalties::default() }), "penalty_window"),
        (penalties(Penalties { dry_breakers: vec![String::new()], ..Penalties::default() }), "breaker"),
        (Request { logit_bias: vec![(336, 1.0)], ..good.clone() }, "logit_bias: token 336"),
        (Request { logit_bias: vec![(3, f32::NAN)], ..good.clone() }, "not a number"),
        (Request { top_logprobs: 21, ..good.clone() }, "top_logprobs"),
        (Request { n: 0, ..good.clone() }, "n is 0"),
        (Request { n: 2, session: Some(host.create_session()), ..good.clone() }, "session"),
        (Request { n: 2, continuations: vec!["a".into()], ..good.clone() }, "continuations"),
    ] {
        let message = host.submit(request).unwrap_err().message;
        assert!(message.contains(words), "{message}");
    }
}
