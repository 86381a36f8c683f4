//! Conversations that are kept, forked, rewound, saved and restored.

use engine::model::KvType;
use engine::{Completion, Constraint, ErrorKind, Finish, Request, SessionId, ToolChoice, Tools};
use testkit::host::{Host, assert_same, chat, request, tokens};

fn turn(host: &Host, session: SessionId, request: Request) -> Completion {
    host.run(&Request { session: Some(session), ..request })
}

fn raw_turn(host: &Host, session: SessionId, seed: u64) -> Completion {
    turn(host, session, request(tokens(70, seed), 30))
}

#[test]
fn a_chat_session_answers_as_the_whole_conversation_would() {
    let host = Host::new("llama", |_| ());
    let session = host.create_session();
    turn(&host, session, chat(&[("system", "You keep the inn at the crossroads.")], 0));
    let first = turn(&host, session, chat(&[("user", "A room, please.")], 10));
    let second = turn(&host, session, chat(&[("user", "How much?")], 10));
    assert!(second.cached_tokens >= first.prompt_tokens.len());
    let whole = [
        ("system", "You keep the inn at the crossroads."),
        ("user", "A room, please."),
        ("assistant", &first.text),
        ("user", "How much?"),
    ];
    assert_same(&[second], &host.run_alone(&[chat(&whole, 10)]));
    let info = host.session_info(session).unwrap();
    assert_eq!((info.turns, info.messages.len()), (3, 5));
    assert!(matches!(raw_turn(&host, session, 1).finish, Finish::Failed(error) if error.message.contains("is a chat")));
}

#[test]
fn forks_and_rewinds_continue_exactly_and_keep_their_kv() {
    for model in ["llama", "mistral", "gemma3"] {
        let host = Host::new(model, |_| ());
        let session = host.create_session();
        raw_turn(&host, session, 1);
        let fork = host.fork_session(session).unwrap();
        let second = raw_turn(&host, session, 2);
        let third = raw_turn(&host, session, 3);
        host.clear_cache().unwrap();
        let forked = raw_turn(&host, fork, 2);
        assert!(second.cached_tokens == 99 && third.cached_tokens == 199 && forked.cached_tokens >= 99, "{model}");
        assert_same(&[forked], std::slice::from_ref(&second));

        host.close_session(fork).unwrap();
        host.rewind_session(session, 1).unwrap();
        host.clear_cache().unwrap();
        assert_same(&[raw_turn(&host, session, 2)], &[second]);
        host.close_session(session).unwrap();
        assert_eq!((host.stats().pages_in_use, host.stats().sessions), (0, 0));
        assert_same(&host.run_alone(&[request(third.prompt_tokens.clone(), 30)]), &[third]);
    }
}

#[test]
fn a_session_takes_one_turn_at_a_time_and_a_cancelled_turn_leaves_no_trace() {
    let host = Host::new("llama", |_| ());
    let session = host.create_session();
    let one = Request { session: Some(session), ..request(tokens(9, 1), 50) };
    let id = host.submit(one.clone()).unwrap();
    host.steps(3);
    assert_eq!(host.submit(one.clone()).unwrap_err().kind, ErrorKind::Busy);
    assert_eq!(host.rewind_session(session, 0).unwrap_err().kind, ErrorKind::Busy);
    host.cancel(id).unwrap();
    host.finish();
    assert_eq!(host.run(&one).prompt_tokens.len(), 9);
    assert_eq!(host.rewind_session(session, 2).unwrap_err().kind, ErrorKind::InvalidArgument);
    host.close_session(session).unwrap();
    assert_eq!(host.submit(one).unwrap_err().kind, ErrorKind::NotFound);
}

#[test]
fn a_saved_session_continues_exactly_in_another_engine() {
    for model in ["llama", "mistral", "gemma3"] {
        let host = Host::new(model, |_| ());
        let session = host.create_session();
        (1..=3).for_each(|seed| drop(raw_turn(&host, session, seed)));
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("存档 é.session");
        host.save_session_to(session, true, &path).unwrap();
        let small = host.save_session(session, false).unwrap();
        let expected = [raw_turn(&host, session, 4)];

        let other = Host::new(model, |options| (options.threads, options.chunk_tokens) = (Some(2), Some(17)));
        let got = [raw_turn(&other, other.restore_session_from(&path).unwrap(), 4)];
        assert_eq!(got[0].cached_tokens, 288, "{model}");
        assert_same(&got, &expected);

        let other = Host::new(model, |_| ());
        let got = [raw_turn(&other, other.restore_session(&small).unwrap(), 4)];
        assert!(got[0].cached_tokens == 0 && small.len() < 4000);
        assert_same(&got, &expected);

        // Other arithmetic: the KV is recomputed, not trusted.
        let other = Host::new(model, |options| options.kv_type = KvType::Q8);
        let got = [raw_turn(&other, other.restore_session_from(&path).unwrap(), 4)];
        assert_eq!((got[0].cached_tokens, &got[0].prompt_tokens), (0, &expected[0].prompt_tokens));
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1, "no temporary file is left");
    }
}

/// Players keep their saves, so each format has one that is never written again. `WRITE_SESSION=1` adds a new format's.
#[test]
fn a_save_of_every_format_still_opens_and_goes_on() {
    let path = |format: u32| format!("{}/tests/fixtures/session-format-{format}.bin", env!("CARGO_MANIFEST_DIR"));
    let (host, first) = (Host::new("llama", |_| ()), "A room for the night, and hay for my horse, please.");
    let session = host.create_session();
    let tools = Tools { json: "[]".into(), choice: ToolChoice::None, parallel: false };
    let settings = Request {
        tools: Some(tools),
        banned_phrases: vec!["dragon".into()],
        stop_token_ids: vec![5],
        logit_bias: vec![(70, f32::NEG_INFINITY)],
        ..chat(&[], 4)
    };
    turn(&host, session, chat(&[("user", first)], 4));
    host.configure_session(session, Request { constraint: Some(Constraint::Regex("[a-z]{9}".into())), ..settings })
        .unwrap();
    let saved = host.save_session(session, true).unwrap();
    let newest = u32::from_le_bytes(saved[8..12].try_into().unwrap());
    if std::env::var_os("WRITE_SESSION").is_some() && !std::fs::exists(path(newest)).unwrap() {
        std::fs::write(path(newest), saved).unwrap();
    }
    for format in 1..=newest {
        let host = Host::new("llama", |_| ());
        let session = host.restore_session_from(path(format).as_ref()).unwrap();
        let messages = host.session_info(session).unwrap().messages;
        let whole = [("user", first), ("assistant", messages[1]["content"].as_str().unwrap()), ("user", "How much?")];
        if format > 1 {
            let reply = turn(&host, host.fork_session(session).unwrap(), Request::default());
            assert!(reply.logprobs.len() == 4 && reply.text.chars().all(|letter| letter.is_ascii_lowercase()));
            host.configure_session(session, Request::default()).unwrap();
        }
        let got = [turn(&host, session, chat(&whole[2..], 10))];
        assert_same(&got, &[Host::new("llama", |_| ()).run(&chat(&whole, 10))]);
        let elsewhere = Host::new("mistral", |_| ());
        let session = elsewhere.restore_session_from(path(format).as_ref()).unwrap();
        assert_eq!(elsewhere.session_info(session).unwrap().messages, messages);
    }
}

#[test]
fn a_damaged_file_is_refused() {
    let host = Host::new("llama", |_| ());
    let session = host.create_session();
    raw_turn(&host, session, 1);
    let saved = host.save_session(session, true).unwrap();
    for at in (0..saved.len()).step_by(997).chain(0..60) {
        let mut flipped = saved.clone();
        flipped[at] ^= 1;
        for bytes in [&flipped[..], &saved[..at]] {
            assert_eq!(host.restore_session(bytes).unwrap_err().kind, ErrorKind::BadFile);
        }
    }
    assert_eq!(host.stats().sessions, 1);
}

#[test]
fn a_failed_save_leaves_what_was_there() {
    let host = Host::new("llama", |_| ());
    let folder = tempfile::tempdir().unwrap();
    let taken = folder.path().join("taken");
    std::fs::create_dir_all(taken.join("inside")).unwrap();
    assert_eq!(host.save_session_to(host.create_session(), true, &taken).unwrap_err().kind, ErrorKind::Io);
    assert!(taken.join("inside").is_dir() && std::fs::read_dir(folder.path()).unwrap().count() == 1);
}
