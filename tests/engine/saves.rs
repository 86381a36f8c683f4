//! Saves across models and releases, of many sessions together, and spread over steps.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use engine::{
    Completion, ErrorKind, Finish, KvType, Request, RequestId, RestoredKv, Role, Saved, SessionId, WeightType,
};
use testkit::host::{Host, assert_same, chat, folder, ram, request, tokens};

fn turn(host: &Host, session: SessionId, request: Request) -> Completion {
    host.run(&Request { session: Some(session), ..request })
}

fn restored_kv(host: &Host, session: SessionId) -> RestoredKv {
    host.session_status(session).unwrap().restored_kv
}

fn completion(host: &Host, id: RequestId) -> Completion {
    host.finish().into_iter().find(|completion| completion.id == id).unwrap()
}

fn save(host: &Host, sessions: &[SessionId]) -> Vec<u8> {
    let done = completion(host, host.submit_save(sessions, true, None).unwrap());
    assert_eq!(done.finish, Finish::Done);
    done.saved
}

/// Sessions that share 640 tokens, and have 64 of their own.
fn village(host: &Host, count: u64) -> Vec<SessionId> {
    let open = |seed| {
        let session = host.create_session();
        turn(host, session, request([tokens(640, 0), tokens(64, seed)].concat(), 1));
        session
    };
    (1..=count).map(open).collect()
}

fn go_on(host: &Host, sessions: &[SessionId]) -> Vec<Completion> {
    sessions.iter().map(|&session| turn(host, session, request(tokens(5, 9), 6))).collect()
}

#[test]
fn a_game_that_saves_and_quits_at_once_keeps_its_saves() {
    let host = Host::new("llama", |_| ());
    let sessions = village(&host, 3);
    let folder = tempfile::tempdir().unwrap();
    let slots = ["1", "2", "3"].map(|name| folder.path().join(name));
    host.pause().unwrap();
    for slot in &slots {
        host.submit_save(&sessions, true, Some(slot.clone())).unwrap();
    }
    drop(host);
    let host = Host::new("llama", |_| ());
    for slot in slots {
        let restored = completion(&host, host.submit_restore(Saved::File(slot)).unwrap()).sessions;
        assert_eq!(restored.len(), 3);
        assert!(restored.iter().all(|&id| matches!(restored_kv(&host, id), RestoredKv::Restored { .. })));
    }
}

/// The save needs the stepper, which the step that calls the waker holds.
#[test]
fn stopping_from_a_waker_does_not_wait_for_a_save() {
    struct SaveAndStop {
        host: Arc<Host>,
        sessions: Vec<SessionId>,
        slot: PathBuf,
        stopped: mpsc::Sender<()>,
    }
    impl Wake for SaveAndStop {
        fn wake(self: Arc<Self>) {
            self.host.submit_save(&self.sessions, true, Some(self.slot.clone())).unwrap();
            self.host.stop();
            self.stopped.send(()).unwrap();
        }
    }
    for duty in [None, Some(100)] {
        let host = Arc::new(Host::new("llama", |_| ()));
        let sessions = village(&host, 1);
        let folder = tempfile::tempdir().unwrap();
        let (stopped, has_stopped) = mpsc::channel();
        host.pause().unwrap();
        host.set_background_duty(duty).unwrap();
        let mut reply = host.start(request(tokens(5, 1), 2)).unwrap().into_future();
        let slot = folder.path().join("slot");
        let waker = Waker::from(Arc::new(SaveAndStop { host: host.clone(), sessions, slot, stopped }));
        assert!(reply.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        host.resume().unwrap();
        let stepping = std::thread::spawn({
            let host = host.clone();
            move || while duty.is_none() && host.step(None).is_ok_and(|unfinished| unfinished > 0) {}
        });
        has_stopped.recv_timeout(Duration::from_secs(60)).expect("stopping has not returned");
        stepping.join().unwrap();
        // Else the engine's own thread might be the one that drops the engine.
        drop(waker);
        while Arc::strong_count(&host) > 1 {
            std::thread::yield_now();
        }
    }
}

/// Builds that multiplied Granite's BF16 matrices as they are wrote no such words, and their KV has other bits.
#[test]
fn a_save_tells_whether_bf16_matrices_were_held_as_f16() {
    let tells = |name| {
        let host = Host::new(name, |_| ());
        String::from_utf8_lossy(&save(&host, &village(&host, 1))).contains("weights as stored, BF16 as F16;")
    };
    assert_eq!(["granite3", "llama"].map(tells), [true, false]);
}

const ASK: &str = "A room for the night, and hay for my horse, and a seat by the fire, please.";

#[test]
fn a_chat_opens_under_any_model_and_tells_what_became_of_its_kv() {
    let host = Host::new("llama", |options| options.quantize = Some(WeightType::Q8_0));
    let session = host.create_session();
    let first = turn(&host, session, chat(&[("system", "Be brief."), ("user", ASK)], 6));
    let saved = host.save_session(session, true).unwrap();
    let whole = [("system", "Be brief."), ("user", ASK), ("assistant", &first.text), ("user", "How much?")];
    let kv_tokens = (first.prompt_tokens.len() + 5) / 32 * 32;

    let portable = |options: &mut engine::Options| {
        options.quantize = Some(WeightType::Q8_0);
        options.instruction_set = Some("portable".into());
    };
    let others = [
        (Host::new("llama", portable), RestoredKv::Restored { tokens: kv_tokens }),
        (Host::new("llama", |options| options.quantize = Some(WeightType::Q4_0)), RestoredKv::OtherArithmetic),
        (Host::new("llama", |options| options.kv_type = KvType::Q8), RestoredKv::OtherArithmetic),
        (Host::new("qwen3.5", |_| ()), RestoredKv::OtherModel),
    ];
    for (other, outcome) in others {
        let session = other.restore_session(&saved).unwrap();
        assert_eq!((restored_kv(&other, session), other.session_status(session).unwrap().turns), (outcome, 1));
        let got = turn(&other, session, chat(&whole[3..], 8));
        assert_eq!(got.cached_tokens > 0, matches!(outcome, RestoredKv::Restored { .. }));
        other.close_session(session).unwrap();
        assert_same(&[got], &other.run_alone(&[chat(&whole, 8)]));
    }
    let without_kv = host.restore_session(&host.save_session(session, false).unwrap()).unwrap();
    assert_eq!(restored_kv(&host, without_kv), RestoredKv::NotSaved);
}

#[test]
fn token_ids_are_never_read_in_another_vocabulary() {
    let host = Host::new("llama", |_| ());
    let [raw, biased] = [(); 2].map(|()| host.create_session());
    let first = turn(&host, raw, request(tokens(40, 1), 3));
    host.configure_session(biased, Request { logit_bias: vec![(70, 100.0)], ..chat(&[], 3) }).unwrap();
    let [raw, biased] = [raw, biased].map(|session| host.save_session(session, true).unwrap());

    let same_ids = Host::new("mistral", |_| ());
    let session = same_ids.restore_session(&raw).unwrap();
    assert_eq!(same_ids.session_info(session).unwrap().tokens, [first.prompt_tokens, first.tokens].concat());
    assert_eq!(turn(&same_ids, same_ids.restore_session(&biased).unwrap(), chat(&[("user", "Hi")], 3)).tokens, [70; 3]);

    let other_ids = Host::new("llama", |options| testkit::tiny::add_markers(folder(options), ["<new>"], false));
    assert!(other_ids.restore_session(&raw).unwrap_err().message.contains("only a chat opens under any model"));
    let session = other_ids.restore_session(&biased).unwrap();
    assert_ne!(turn(&other_ids, session, chat(&[("user", "Hi")], 3)).tokens, [70; 3]);
}

#[test]
fn sessions_save_together_with_what_they_share_written_once() {
    for model in ["llama", "gemma3", "qwen3.5"] {
        let host = Host::new(model, |_| ());
        let sessions = village(&host, 6);
        let saved = save(&host, &sessions);
        let apart: usize = sessions.iter().map(|&session| host.save_session(session, true).unwrap().len()).sum();
        if model == "llama" {
            let without_kv = completion(&host, host.submit_save(&sessions, false, None).unwrap()).saved;
            assert_eq!((saved.len() - without_kv.len()) / host.stats().page_bytes as usize, 20 + 6 * 2);
        }
        assert!(saved.len() < apart, "{model}");
        assert!(host.restore_session(&saved).unwrap_err().message.contains("holds 6 sessions"));

        let mut other = Host::new(model, |_| ());
        other.budget = Some(Duration::ZERO);
        let beside = request(tokens(20, 77), 40);
        other.submit(beside.clone()).unwrap();
        other.submit_restore(Saved::Bytes(saved)).unwrap();
        let mut done = other.finish();
        done.sort_by_key(|completion| completion.id);
        assert_same(&done[..1], &[host.run(&beside)]);
        let restored = &done[1].sessions;
        assert!(restored.iter().all(|&id| restored_kv(&other, id) == RestoredKv::Restored { tokens: 704 }), "{model}");
        other.audit();
        let got = go_on(&other, restored);
        assert!(got.iter().all(|completion| completion.cached_tokens == 704), "{model}");
        assert_same(&got, &go_on(&host, &sessions));
    }
}

#[test]
fn a_save_holds_the_sessions_as_they_were_when_it_was_asked_for() {
    let host = Host::new("llama", |_| ());
    let session = host.create_session();
    host.add_message(session, Role::User, "Before.").unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("存档");
    let id = host.submit_save(&[session, session], true, Some(path.clone())).unwrap();
    host.add_message(session, Role::User, "After.").unwrap();
    host.close_session(session).unwrap();
    assert_eq!(completion(&host, id).finish, Finish::Done);
    let restored = completion(&host, host.submit_restore(Saved::File(path)).unwrap()).sessions;
    assert_eq!(restored.iter().map(|&id| host.session_status(id).unwrap().messages).collect::<Vec<_>>(), [1, 1]);

    let failure = |id| match completion(&host, id).finish {
        Finish::Failed(error) => error.kind,
        finish => panic!("{finish:?}"),
    };
    let absent = folder.path().join("absent/save");
    assert_eq!(failure(host.submit_save(&restored, false, Some(absent.clone())).unwrap()), ErrorKind::Io);
    assert_eq!(failure(host.submit_restore(Saved::File(absent)).unwrap()), ErrorKind::Io);
    assert_eq!(failure(host.submit_restore(Saved::Bytes(b"LIBENGSS".to_vec())).unwrap()), ErrorKind::BadFile);
    assert_eq!(host.submit_save(&[session], false, None).unwrap_err().kind, ErrorKind::NotFound);
}

#[test]
fn a_restore_takes_many_small_steps_and_can_be_cancelled_or_squeezed_at_any_of_them() {
    let host = Host::new("llama", |_| ());
    let sessions = village(&host, 2);
    let saved = save(&host, &sessions);
    let expected = go_on(&host, &sessions);
    for steps in [0, 1, 2, 9, 30] {
        let other = Host::new("llama", |_| ());
        let begin = || {
            let id = other.submit_restore(Saved::Bytes(saved.clone())).unwrap();
            other.await_preparation();
            for _ in 0..steps {
                assert_eq!(other.step(Some(Duration::ZERO)).unwrap(), 1);
            }
            id
        };
        let id = begin();
        other.cancel(id).unwrap();
        assert_eq!(completion(&other, id).finish, Finish::Cancelled);
        other.clear_cache().unwrap();
        assert_eq!((other.stats().sessions, other.stats().pages_in_use, other.stats().pages_cached), (0, 0, 0));

        let id = begin();
        other.set_budget(ram(other.stats().minimum_budget_bytes)).unwrap();
        let restored = completion(&other, id).sessions;
        assert_eq!(restored_kv(&other, restored[1]), RestoredKv::NoRoom);
        other.audit();
        other.set_budget(ram(1 << 30)).unwrap();
        assert_same(&go_on(&other, &restored), &expected);
    }
}
