//! A turn costs what its context holds, however long the session has lived. The cost is counted in allocations.

use engine::{Finish, Request, Role, Saved};
use testkit::heap::{self, Counting};
use testkit::host::{Host, chat};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_turn_after_fifty_thousand_costs_no_more_than_one_after_a_hundred() {
    let host = Host::new("llama", |options| options.context_tokens = Some(1024));
    let session = host.create_session();
    let line = "The ferry is late again, and the river is high. ".repeat(2);
    let mut costs = Vec::new();
    for turns in [100, 50_000] {
        while host.session_status(session).unwrap().messages < 2 * turns {
            host.add_message(session, Role::User, &line).unwrap();
            host.add_message(session, Role::Assistant, &line).unwrap();
        }
        let before = heap::allocated_bytes();
        for _ in 0..8 {
            let turn = Request { session: Some(session), drop_old_turns: true, ..chat(&[("user", &line)], 2) };
            assert_eq!(host.run(&turn).finish, Finish::MaxTokens);
            host.interrupt_session(session, &line).unwrap();
            host.edit_message(session, -2, &line).unwrap();
        }
        costs.push(heap::allocated_bytes() - before);
    }
    assert!(costs[1] < costs[0] * 3 / 2, "{costs:?}");

    // It is over every limit on one request's chat, and still saves and opens.
    host.submit_restore(Saved::Bytes(host.save_session(session, true).unwrap())).unwrap();
    let restored = host.finish()[0].sessions[0];
    assert_eq!(host.session_status(restored).unwrap().messages, 100_016);
}
