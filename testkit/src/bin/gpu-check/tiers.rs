//! Whole requests through an engine on the card, with layers in each tier.

use std::time::Duration;

use engine::backend::gpu::HostLayers;
use engine::tier::Home;
use engine::weights::WeightType;
use engine::{Completion, Finish};
use testkit::checks::Outcome;
use testkit::host::{Host, request, tokens};

use crate::card;

pub fn check() -> Outcome {
    let requests = [request(tokens(40, 1), 12), request(tokens(3, 2), 12)];
    let answer = |completion: Completion| (completion.finish, completion.tokens, completion.logprobs);
    let mut expected = None;
    for (host_layers, budget) in [HostLayers::Stream, HostLayers::Cpu]
        .into_iter()
        .flat_map(|way| [None, Some(Duration::from_micros(50))].map(|budget| (way, budget)))
    {
        let mut host = Host::try_new("gemma3", |options| {
            options.device = card::target().device;
            options.device_index = card::target().index;
            options.quantize = Some(WeightType::Q8_0);
            options.host_layers = host_layers;
            options.threads = Some(2);
        })?;
        let run = |host: &Host| -> Vec<_> { host.run_all(&requests).into_iter().map(answer).collect() };
        let expected = expected.get_or_insert_with(|| run(&host));
        host.clear_cache()?;
        host.evict_layers(0..5, Home::Host)?;
        host.evict_layers(3..4, Home::File)?;
        host.budget = budget;
        if run(&host) != *expected || expected[0].0 != Finish::MaxTokens {
            return Err(format!("the replies change with {host_layers:?} and steps of {budget:?}").into());
        }
    }
    Ok(())
}
