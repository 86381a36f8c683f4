//! The order of events, and the handles of a Rust host.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use engine::{Completion, Engine, ErrorKind, Event, Finish, Prompt, Request, Role, Session};
use testkit::host::{Host, assert_same, chat, request, tokens};

fn streamed(seed: u64, max_tokens: usize) -> Request {
    Request { stream: true, ..request(tokens(9, seed), max_tokens) }
}

/// It polls only after a wake, so one that is missing ends the test.
fn block_on<F: IntoFuture>(future: F) -> F::Output {
    struct Signal(mpsc::Sender<()>);
    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let (sender, woken) = mpsc::channel();
    let waker = Waker::from(Arc::new(Signal(sender)));
    let mut future = pin!(future.into_future());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => woken.recv_timeout(Duration::from_secs(60)).expect("nothing woke the task"),
        }
    }
}

#[test]
fn a_completion_comes_after_its_own_text_and_before_later_text() {
    let host = Host::new("llama", |_| ());
    let ids = host.submit_all(&[streamed(1, 4), streamed(2, 40)]);
    while host.step(None).unwrap() > 0 {}
    let mut texts = [String::new(), String::new()];
    let mut long_text_at_each_end = Vec::new();
    while let Some(event) = host.poll_event() {
        match event {
            Event::Piece(piece) => texts[usize::from(piece.id == ids[1])] += &piece.text,
            Event::Completed(completion) => {
                assert_eq!(completion.text, texts[usize::from(completion.id == ids[1])]);
                long_text_at_each_end.push(texts[1].len());
            }
        }
    }
    assert!(long_text_at_each_end[0] < long_text_at_each_end[1], "{long_text_at_each_end:?}");
}

#[test]
fn polling_text_apart_does_not_hold_a_completion_back() {
    let host = Host::new("llama", |_| ());
    host.submit(streamed(1, 20)).unwrap();
    while host.step(None).unwrap() > 0 {}
    assert!(std::iter::from_fn(|| host.poll_text()).count() > 0);
    assert!(matches!(host.poll_event(), Some(Event::Completed(_))));
}

#[test]
fn replies_equal_polled_completions_whoever_steps() {
    let requests: Vec<_> = (0..6).map(|seed| request(tokens(9, seed), 12)).collect();
    let host = Host::new("llama", |_| ());
    let expected = host.run_alone(&requests);
    let engine: &Engine = &host;
    for duty in [None, Some(100)] {
        engine.set_background_duty(duty).unwrap();
        let got: Vec<Completion> = std::thread::scope(|scope| {
            let spawn = |request: &Request| {
                let request = request.clone();
                scope.spawn(move || engine.generate(request).unwrap())
            };
            let threads: Vec<_> = requests.iter().map(spawn).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert_same(&got, &expected);
        for reply in [engine.stream(requests[0].clone()), engine.start(requests[0].clone())] {
            assert_eq!(reply.unwrap().text().collect::<Result<String, _>>().unwrap(), expected[0].text);
        }
        assert_eq!(engine.poll_event(), None);
    }
    assert_same(&[block_on(engine.stream(requests[1].clone()).unwrap()).unwrap()], &expected[1..2]);
}

#[test]
fn a_waiting_thread_steps_once_the_background_duty_ends() {
    let host = Host::new("llama", |options| options.background_duty_percent = Some(100));
    host.pause().unwrap();
    let reply = host.start(streamed(1, 5)).unwrap();
    let waiting = std::thread::spawn(|| reply.wait());
    std::thread::sleep(Duration::from_millis(30));
    host.set_background_duty(None).unwrap();
    host.resume().unwrap();
    assert_eq!(waiting.join().unwrap().unwrap().tokens.len(), 5);
}

#[test]
fn a_dropped_reply_is_cancelled_and_leaves_nothing_behind() {
    let host = Host::new("llama", |_| ());
    // Before it starts, while it runs, and after it has ended.
    for passes in [0, 5, 40] {
        let reply = host.start(streamed(1, 20)).unwrap();
        host.steps(passes);
        drop(reply);
        assert_eq!(host.finish(), []);
        assert_eq!(host.poll_event(), None);
        host.audit();
    }
    assert_eq!(host.stats().requests_cancelled, 2);
}

#[test]
fn a_failed_request_and_a_closed_engine_are_errors() {
    let host = Host::new("llama", |options| options.background_duty_percent = Some(100));
    let malformed = || Request::new(Prompt::ChatJson("[".into()));
    assert_eq!(host.generate(malformed()).unwrap_err().kind, ErrorKind::InvalidArgument);
    assert!(host.stream(malformed()).unwrap().text().next().unwrap().is_err());
    assert!(block_on(host.start(malformed()).unwrap()).is_err());

    host.pause().unwrap();
    let [blocking, awaited, late] = [1, 2, 3].map(|seed| host.start(streamed(seed, 5)).unwrap());
    let threads = [std::thread::spawn(|| blocking.wait()), std::thread::spawn(|| block_on(awaited))];
    std::thread::sleep(Duration::from_millis(30));
    drop(host);
    for outcome in threads.map(|thread| thread.join().unwrap()).into_iter().chain([late.wait()]) {
        assert_eq!(outcome.unwrap_err().kind, ErrorKind::Cancelled);
    }
}

#[test]
fn a_session_keeps_its_turns_and_closes_when_it_is_dropped() {
    let host = Host::new("llama", |_| ());
    let session = host.session();
    session.configure(Request { system_message: Some("Be brief.".into()), ..chat(&[], 6) }).unwrap();
    session.add_message(Role::Assistant, "Well?").unwrap();
    let first = session.generate(Request::user("Hi")).unwrap();
    let expected = host.run(&chat(&[("system", "Be brief."), ("assistant", "Well?"), ("user", "Hi")], 6));
    assert_eq!(first.text, expected.text);

    let left = session.stream(Request::user("Never mind")).unwrap();
    host.steps(2);
    drop(left);
    let copies = [session.fork().unwrap(), Session::restore(&host, &session.save(false).unwrap()).unwrap()];
    let second = session.generate(Request::user("More")).unwrap();
    assert_eq!((&second.finish, session.info().unwrap().messages.len()), (&Finish::MaxTokens, 6));
    for copy in &copies {
        assert_eq!(copy.generate(Request::user("More")).unwrap().tokens, second.tokens);
    }
    drop((copies, session));
    assert_eq!(host.stats().sessions, 0);
}
