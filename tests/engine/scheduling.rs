//! Who runs when.

use engine::kv::{Kv, Need, PageMemory, Place, Tier};
use engine::model::CacheKind;
use engine::sched::{Config, Job, PassLimits, Planned, Ranking, Scheduler, SequenceId};
use engine::{Batching, ErrorKind, Finish, Policy, Request, RequestId, State};
use testkit::host::{Host, assert_same, request, tokens};

fn order(host: &Host) -> Vec<u64> {
    host.finish().iter().map(|completion| completion.id.0).collect()
}

fn with_priority(priority: i32, request: Request) -> Request {
    Request { priority, ..request }
}

#[test]
fn policies_and_priorities_order_the_queue() {
    let jobs = [(0, 300), (0, 20), (1, 2), (0, 100), (-1, 400)];
    let requests = jobs.map(|(priority, length)| with_priority(priority, request(tokens(5, length as u64), length)));
    for (policy, expected) in [(Policy::FirstCome, [5, 1, 2, 4, 3]), (Policy::ShortestFirst, [5, 2, 4, 1, 3])] {
        let host =
            Host::new("llama", |options| (options.slots, options.policy, options.ageing_us) = (1, policy, 1 << 40));
        host.submit_all(&requests);
        assert_eq!(order(&host), expected);
    }
}

#[test]
fn round_robin_takes_turns_and_changes_no_reply() {
    let requests = [60, 30, 5].map(|length| request(tokens(40, length as u64), length));
    let host = Host::new("mistral", |options| {
        options.slots = 1;
        options.policy = Policy::RoundRobin;
        options.time_slice_us = 0;
    });
    let expected = host.run_alone(&requests);
    host.submit_all(&requests);
    let mut got = host.finish();
    got.reverse();
    assert_same(&got, &expected);
    assert!(got[0].preemptions >= 20);
}

#[test]
fn an_urgent_request_takes_a_slot_and_the_other_resumes_without_recomputing() {
    let host = Host::new("gemma3", |options| (options.slots, options.ageing_us) = (1, 1 << 40));
    let requests = [with_priority(3, request(tokens(100, 1), 30)), request(tokens(10, 2), 5)];
    let expected = host.run_alone(&requests);
    host.clear_cache().unwrap();
    let background = host.submit(requests[0].clone()).unwrap();
    host.steps(4);
    let urgent = host.submit(requests[1].clone()).unwrap();
    assert_eq!(host.status(urgent).unwrap().state, State::Pending);
    host.steps(1);
    assert_eq!([background, urgent].map(|id| host.status(id).unwrap().state), [State::Preempted, State::Decode]);
    assert_eq!((host.stats().requests_preempted, host.stats().requests_decoding), (1, 1));
    let mut got = host.finish();
    got.reverse();
    assert_same(&got, &expected);
    assert_eq!(host.stats().prefill_tokens, 2 * 110);
}

#[test]
fn a_long_prompt_stalls_neither_a_reply_nor_a_short_prompt() {
    let host = Host::new("llama", |options| options.chunk_tokens = Some(100));
    let reply = host.submit(request(tokens(3, 1), 100)).unwrap();
    host.steps(1);
    let [long, short] =
        [(3000, 2), (9, 3)].map(|(length, seed)| host.submit(request(tokens(length, seed), 100)).unwrap());
    for step in 1..=10 {
        let before = host.status(long).unwrap().prompt_tokens_done;
        host.steps(1);
        assert_eq!([reply, short].map(|id| host.status(id).unwrap().generated_tokens), [step + 1, step]);
        let status = host.status(long).unwrap();
        assert!(status.state == State::Prefill && status.prompt_tokens == 3000 && status.prompt_tokens_done > before);
    }
}

#[test]
fn cancel_and_deadline_end_a_request_in_every_state() {
    let host =
        Host::new("llama", |options| (options.slots, options.chunk_tokens, options.ageing_us) = (2, Some(50), 1 << 40));
    let submit =
        |priority, prompt| host.submit(with_priority(priority, request(tokens(prompt, prompt as u64), 500))).unwrap();
    let preempted = submit(5, 4);
    host.steps(2);
    let decoding = submit(0, 5);
    let prefilling = submit(0, 1000);
    let pending = submit(9, 6);
    host.steps(3);
    let ids = [preempted, decoding, prefilling, pending];
    assert_eq!(
        ids.map(|id| host.status(id).unwrap().state),
        [State::Preempted, State::Decode, State::Prefill, State::Pending]
    );
    let late = host.submit(Request { deadline_us: Some(0), priority: 9, ..request(tokens(3, 9), 5) }).unwrap();
    ids.iter().for_each(|&id| host.cancel(id).unwrap());
    host.steps(1);
    assert_eq!((host.unfinished(), host.stats().pages_in_use, host.stats().requests_cancelled), (0, 0, 5));
    for done in host.finish() {
        assert_eq!(done.finish, if done.id == late { Finish::Deadline } else { Finish::Cancelled });
        assert_eq!(done.tokens.len(), if done.id == decoding { 3 } else { 2 * usize::from(done.id == preempted) });
    }
}

#[test]
fn a_full_queue_refuses_until_there_is_room() {
    let host = Host::new("llama", |options| (options.slots, options.max_queue) = (1, 2));
    let one = request(tokens(3, 1), 1);
    host.submit_all(&[one.clone(), one.clone(), one.clone()]);
    assert_eq!(host.submit(one.clone()).unwrap_err().kind, ErrorKind::QueueFull);
    host.steps(1);
    host.submit(one).unwrap();
    assert_eq!(order(&host), [1, 2, 3, 4]);
}

#[test]
fn flush_starts_a_batch_that_would_wait() {
    let mut host = Host::new("llama", |options| options.batching = Batching { min: 8, timeout_us: u64::MAX, max: 8 });
    host.budget = Some(std::time::Duration::from_secs(60));
    host.submit(request(tokens(3, 1), 2)).unwrap();
    host.steps(2);
    assert_eq!((host.stats().requests_pending, host.stats().batches), (1, 0));
    host.flush();
    assert_eq!(order(&host), [1]);
}

pub struct Plenty;

impl PageMemory for Plenty {
    fn grow(&mut self, _: Tier, _: Need) -> usize {
        16
    }

    fn frame_limit(&self) -> usize {
        usize::MAX
    }

    fn copy(&mut self, _: Place, _: Place) {}
}

/// The scheduler alone, where the test owns the clock.
struct Clocked(Scheduler<()>);

impl Clocked {
    fn new(slots: usize, policy: Policy, batching: Batching) -> Self {
        let ranking = Ranking { policy, ageing_us: 1000, time_slice_us: 100 };
        Self(Scheduler::new(Config { slots, ranking, batching, chunk_rows: 10 }, Kv::new(vec![CacheKind::Full], 0, 0)))
    }

    fn submit(&mut self, id: u64, priority: i32, prompt: usize, arrival_us: u64) {
        let job = Job {
            tokens: tokens(prompt, id),
            prompt_len: prompt,
            max_len: prompt + 1,
            priority,
            arrival_us,
            ..Job::default()
        };
        self.0.submit(SequenceId { request: RequestId(id), index: 0 }, job, ());
    }

    /// One pass; returns who was in it. A request ends with its prompt.
    fn pass(&mut self, now_us: u64) -> Vec<u64> {
        self.0.begin_plan(PassLimits { alone: 10, beside_replies: 10, less_urgent: 0 });
        while self.0.plan_piece(now_us, &mut Plenty) != Planned::Done {}
        let mut chunks = Vec::new();
        self.0.take_chunks(&mut chunks);
        for chunk in &chunks {
            self.0.commit(chunk, chunk.positions.end);
            if !chunk.outputs.is_empty() {
                self.0.remove(chunk.id, true);
            }
        }
        chunks.iter().map(|chunk| chunk.id.request.0).collect()
    }
}

#[test]
fn ageing_lets_a_request_through_an_endless_stream_of_better_ones() {
    for (policy, priority, prompt) in [(Policy::FirstCome, 3, 10), (Policy::ShortestFirst, 0, 900)] {
        let mut clocked = Clocked::new(1, policy, Batching::IMMEDIATE);
        clocked.submit(0, priority, prompt, 0);
        let served = (1..100).find(|&turn| {
            clocked.submit(turn, 0, 10, turn * 100);
            clocked.pass(turn * 100).contains(&0)
        });
        assert!(served.is_some_and(|turn| (5..=32).contains(&turn)), "{policy:?}: {served:?}");
    }
}

#[test]
fn the_collector_waits_for_its_minimum_or_its_timeout_and_keeps_its_maximum() {
    let mut clocked = Clocked::new(64, Policy::FirstCome, Batching { min: 3, timeout_us: 500, max: 4 });
    clocked.submit(1, 0, 1, 100);
    clocked.submit(2, 0, 1, 400);
    assert_eq!((clocked.pass(599), clocked.0.next_event_us()), (vec![], Some(600)));
    assert_eq!(clocked.pass(600), [1, 2]);
    (3..9).for_each(|id| clocked.submit(id, 0, 1, 700));
    assert_eq!([clocked.pass(700), clocked.pass(701)], [vec![3, 4, 5, 6], vec![7, 8]]);
}

#[test]
fn an_urgent_request_does_not_wait_for_an_old_backlog() {
    let mut clocked = Clocked::new(2, Policy::FirstCome, Batching::IMMEDIATE);
    (1..50).for_each(|id| clocked.submit(id, 1, 100, 0));
    // By now the backlog has aged past every priority, also the two in the slots.
    assert_eq!(clocked.pass(100_000), [1]);
    for urgent in 100..110 {
        clocked.submit(urgent, 0, 5, 100_000);
        assert!(clocked.pass(100_001).contains(&urgent) || clocked.pass(100_002).contains(&urgent), "{urgent}");
    }
}
