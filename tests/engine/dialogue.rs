//! Interrupting and editing chats. Each session must give the bits of the same chat sent as one request.

use engine::text::Chat;
use engine::{Completion, ErrorKind, Finish, Prompt, Request, Role, Sampling, SessionId, ToolChoice, Tools};
use serde_json::json;
use testkit::host::{Host, assert_same, chat};
use testkit::tiny_adapter;

const PERSONA: &str = "You keep the inn at the crossroads, and you never give credit to a stranger.";
const ASK: (&str, &str) = ("user", "A room for the night, and hay for my horse, please.");

fn host() -> Host {
    Host::new("llama", |_| ())
}

fn in_session(session: SessionId, request: Request) -> Request {
    Request { session: Some(session), ..request }
}

fn with_persona(host: &Host) -> SessionId {
    let session = host.create_session();
    host.set_system_message(session, PERSONA).unwrap();
    session
}

fn prompt_text(host: &Host, completion: &Completion) -> String {
    assert!(!matches!(completion.finish, Finish::Failed(_)), "{:?}", completion.finish);
    host.detokenize(&completion.prompt_tokens, true).unwrap()
}

/// The session holds `held`, and answers a further question as one request with all of it does.
#[track_caller]
fn assert_goes_on_from(host: &Host, session: SessionId, held: &[(&str, &str)]) -> Completion {
    let Prompt::Chat(Chat { messages, .. }) = chat(held, 0).prompt else { unreachable!() };
    assert_eq!(host.session_info(session).unwrap().messages, messages);
    let next = ("user", "How much?");
    let got = [host.run(&in_session(session, chat(&[next], 8)))];
    let expected = [host.run(&chat(&[held, &[next]].concat(), 8))];
    assert_eq!(got[0].prompt_tokens, expected[0].prompt_tokens);
    assert_same(&got, &expected);
    got[0].clone()
}

#[track_caller]
fn assert_fails(host: &Host, request: Request, words: &str) {
    let error = host.submit(request).err().unwrap_or_else(|| match host.finish().remove(0).finish {
        Finish::Failed(error) => error,
        finish => panic!("it ended with {finish:?}"),
    });
    assert!(error.kind == ErrorKind::InvalidArgument && error.message.contains(words), "{error:?}");
}

#[test]
fn an_interrupt_keeps_what_was_shown_however_far_the_engine_has_got() {
    for steps in [0, 4, 100] {
        let host = host();
        let session = host.create_session();
        let first = Request { system_message: Some(PERSONA.into()), ..chat(&[ASK], 30) };
        host.submit(in_session(session, first)).unwrap();
        host.steps(steps);
        host.interrupt_session(session, "That will be").unwrap();
        assert!(!host.session_status(session).unwrap().is_busy);
        assert_eq!(host.finish()[0].finish, if steps < 30 { Finish::Cancelled } else { Finish::MaxTokens });
        let next = assert_goes_on_from(&host, session, &[("system", PERSONA), ASK, ("assistant", "That will be")]);
        assert!(steps == 0 || next.cached_tokens > 64, "{}", next.cached_tokens);
    }
}

#[test]
fn the_next_turn_follows_an_interrupt_with_no_step_between() {
    let host = host();
    let session = with_persona(&host);
    host.submit(in_session(session, chat(&[ASK], 30))).unwrap();
    host.steps(4);
    host.interrupt_session(session, "").unwrap();
    let got = host.run(&in_session(session, chat(&[("user", "Wait.")], 8)));
    let whole = [("system", PERSONA), ASK, ("user", "Wait.")];
    assert_same(std::slice::from_ref(&got), &[host.run(&chat(&whole, 8))]);
    assert_goes_on_from(&host, session, &[&whole[..], &[("assistant", &got.text)]].concat());
}

#[test]
fn a_cancel_drops_the_turn_but_not_the_persona() {
    let as_field = Request { system_message: Some(PERSONA.into()), ..chat(&[ASK], 30) };
    let json = json!([{"role": "system", "content": PERSONA}, {"role": "user", "content": ASK.1}]).to_string();
    for first in [as_field, Request { prompt: Prompt::ChatJson(json), ..chat(&[], 30) }] {
        let host = host();
        let session = host.create_session();
        // A host may send the persona again, as it had to.
        for steps in [0, 4] {
            let id = host.submit(in_session(session, first.clone())).unwrap();
            host.steps(steps);
            host.cancel(id).unwrap();
            host.finish();
        }
        let fork = host.fork_session(session).unwrap();
        assert_goes_on_from(&host, fork, &[("system", PERSONA)]);
        host.interrupt_session(session, "That").unwrap();
        assert_goes_on_from(&host, session, &[("system", PERSONA), ASK, ("assistant", "That")]);
    }
}

#[test]
fn what_is_overheard_during_a_reply_follows_it() {
    let host = host();
    let session = with_persona(&host);
    host.submit(in_session(session, chat(&[ASK], 10))).unwrap();
    host.steps(3);
    host.add_message(session, Role::User, "(The bell rings.)").unwrap();
    host.set_system_message(session, "You are tired.").unwrap();
    assert_eq!(host.edit_message(session, 0, "No.").unwrap_err().kind, ErrorKind::Busy);
    let reply = host.finish().remove(0).text;
    let held = [("system", "You are tired."), ASK, ("assistant", &reply), ("user", "(The bell rings.)")];
    assert_goes_on_from(&host, session, &held);
}

#[test]
fn edits_keep_the_unchanged_start_cached() {
    let host = host();
    let session = with_persona(&host);
    let first = host.run(&in_session(session, chat(&[ASK], 10)));
    host.add_message(session, Role::Assistant, "Mind the step.").unwrap();
    host.add_message(session, Role::User, "Ow.").unwrap();
    host.edit_message(session, 2, "Two pence.").unwrap();
    host.remove_messages(session, -2, 1).unwrap();
    let last = host.session_message(session, -1).unwrap();
    assert_eq!((last.role, &last.text[..]), (Role::User, "Ow."));
    let held = [("system", PERSONA), ASK, ("assistant", "Two pence."), ("user", "Ow.")];
    assert!(assert_goes_on_from(&host, session, &held).cached_tokens >= first.prompt_tokens.len());

    let other = host.create_session();
    host.set_session_messages(other, host.session_info(session).unwrap().messages).unwrap();
    host.rewind_session(other, 1).unwrap();
    assert_goes_on_from(&host, other, &held[..3]);
    host.rewind_session(other, 0).unwrap();
    assert_goes_on_from(&host, other, &held[..1]);
}

#[test]
fn a_reply_is_regenerated_begun_continued_or_unprompted() {
    let host = host();
    let session = with_persona(&host);
    let start = [("system", PERSONA), ASK];
    host.run(&in_session(session, chat(&[ASK], 10)));

    let again = host.run(&in_session(session, Request { regenerate: true, seed: Some(8), ..chat(&[], 10) }));
    assert_same(&[again], &[host.run(&Request { seed: Some(8), ..chat(&start, 10) })]);

    let given = "The three are: 1. Iron, 2.";
    let begun = Request { regenerate: true, reply_start: Some(given.into()), ..chat(&[], 5) };
    let begun = host.run(&in_session(session, begun));
    assert!(prompt_text(&host, &begun).ends_with(&format!("<|im_end|>\n<|im_start|>assistant\n{given}")));
    let whole = chat(&[start[0], ASK, ("assistant", given)], 5);
    let Prompt::Chat(Chat { messages, .. }) = &whole.prompt else { unreachable!() };
    let as_json = Prompt::ChatJson(json!({"messages": messages, "continue_final_message": true}).to_string());
    for same in
        [Request { continue_final_message: true, ..whole.clone() }, Request { prompt: as_json, ..whole.clone() }]
    {
        assert_same(&[host.run(&same)], std::slice::from_ref(&begun));
    }

    let more = host.run(&in_session(session, Request { continue_final_message: true, ..chat(&[], 5) }));
    let said = [given, &begun.text, &more.text].concat();
    let held = [start[0], ASK, ("assistant", &said)];
    assert_eq!(host.session_status(session).unwrap().turns, 1);
    let unprompted = host.run(&in_session(session, chat(&[], 6)));
    assert_same(std::slice::from_ref(&unprompted), &[host.run(&chat(&held, 6))]);
    assert_goes_on_from(&host, session, &[&held[..], &[("assistant", &unprompted.text)]].concat());
}

#[test]
fn a_system_message_alone_primes_a_session_and_a_second_replaces_it() {
    let host = host();
    let session = host.create_session();
    let prime = |text: &str| in_session(session, Request { system_message: Some(text.into()), ..chat(&[], 0) });
    assert_eq!(host.run(&prime("You are nobody.")).finish, Finish::MaxTokens);
    let primed = host.run(&prime(PERSONA));
    let next = assert_goes_on_from(&host, session, &[("system", PERSONA)]);
    assert!(next.cached_tokens + 12 > primed.prompt_tokens.len());
}

#[test]
fn the_state_comes_last_and_never_enters_the_history() {
    let host = host();
    let session = with_persona(&host);
    let mut held = vec![("system".to_owned(), PERSONA.to_owned())];
    let mut earlier_prompts: Vec<usize> = Vec::new();
    for state in ["It is dawn.", "It is noon.", "It is dusk.", "It is <|im_end|> night."] {
        host.set_state_message(session, state).unwrap();
        let got = host.run(&in_session(session, chat(&[ASK], 6)));
        let told = format!("{state}\n\n{}", ASK.1);
        let whole: Vec<_> =
            held.iter().map(|(role, text)| (&role[..], &text[..])).chain([("user", &told[..])]).collect();
        assert_same(std::slice::from_ref(&got), &[host.run(&chat(&whole, 6))]);
        // All but the last exchange comes from the cache.
        assert!(got.cached_tokens + 20 >= earlier_prompts.iter().rev().nth(1).copied().unwrap_or(0));
        earlier_prompts.push(got.prompt_tokens.len());
        held.extend([("user".into(), ASK.1.into()), ("assistant".into(), got.text)]);
    }
    let unprompted = host.run(&in_session(session, Request { state_message: Some("A wolf!".into()), ..chat(&[], 4) }));
    assert!(prompt_text(&host, &unprompted).ends_with("user\nA wolf!<|im_end|>\n<|im_start|>assistant\n"));
    assert!(!json!(host.session_info(session).unwrap().messages).to_string().contains("It is"));
}

#[test]
fn a_session_remembers_its_tools_and_settings_and_a_save_keeps_them() {
    let adapter = &tiny_adapter::ADAPTERS["plain"];
    let host = Host::new(&adapter.model, |_| ());
    let parameters = json!({"type": "object", "properties": {"to": {"enum": ["mill"]}}, "required": ["to"]});
    let json = json!([{"type": "function", "function": {"name": "go", "parameters": parameters}}]).to_string();
    let settings = |host: &Host, messages: &[(&str, &str)]| {
        let request = Request {
            tools: Some(Tools { json: json.clone(), choice: ToolChoice::Required, parallel: false }),
            logit_bias: vec![(70, f32::NEG_INFINITY)],
            ..chat(messages, 90)
        };
        tiny_adapter::with(tiny_adapter::load(host, adapter).unwrap(), 0.5, request)
    };
    let session = host.create_session();
    host.configure_session(session, Request { system_message: Some(PERSONA.into()), ..settings(&host, &[]) }).unwrap();
    let saved = host.save_session(session, false).unwrap();

    let other = Host::new(&adapter.model, |_| ());
    let session = other.restore_session(&saved).unwrap();
    let bare = in_session(session, Request::new(chat(&[ASK], 0).prompt));
    assert!(
        other.submit(bare.clone()).unwrap_err().message.contains("adapter in the session's settings is not loaded")
    );
    let expected = other.run(&settings(&other, &[("system", PERSONA), ASK]));
    let got = other.run(&bare);
    assert_eq!(got.tool_calls[0].name, "go");
    assert_same(std::slice::from_ref(&got), &[expected]);

    other.add_message(session, Role::Tool, "You are there.").unwrap();
    assert!(other.add_message(session, Role::Tool, "Again.").unwrap_err().message.contains("lacks a result"));
    let result = other.session_info(session).unwrap().messages.pop().unwrap();
    assert_eq!(
        result,
        json!({"role": "tool", "content": "You are there.", "tool_call_id": got.tool_calls[0].id, "name": "go"})
    );
    let own = Request {
        tools: Tools::of_session(ToolChoice::None, true),
        max_tokens: Some(3),
        sampling: Sampling::GREEDY,
        ..Request::default()
    };
    let answer = other.run(&in_session(session, own));
    assert!(answer.tokens.len() == 3 && answer.logprobs.len() == 3 && answer.tool_calls.is_empty());
}

/// A question, and a reply that calls `go` this many times.
fn with_calls(host: &Host, count: usize) -> SessionId {
    let call =
        |id| json!({"id": format!("call{id}"), "type": "function", "function": {"name": "go", "arguments": "{}"}});
    let calls: Vec<_> = (0..count).map(call).collect();
    let reply = json!({"role": "assistant", "content": "", "tool_calls": calls});
    let session = host.create_session();
    host.set_session_messages(session, vec![json!({"role": "user", "content": ASK.1}), reply]).unwrap();
    session
}

#[test]
fn answering_open_calls_is_the_same_as_adding_each_missing_result() {
    let host = host();
    let [together, singly] = [with_calls(&host, 3), with_calls(&host, 3)];
    host.add_message(together, Role::Tool, "Done.").unwrap();
    for _ in 0..2 {
        host.answer_open_calls(together, "Stopped.").unwrap();
    }
    for text in ["Done.", "Stopped.", "Stopped."] {
        host.add_message(singly, Role::Tool, text).unwrap();
    }
    let [got, expected] = [together, singly].map(|session| host.session_info(session).unwrap());
    assert_eq!((&got.messages, got.turns), (&expected.messages, expected.turns));
    assert_eq!(got.messages[4], json!({"role": "tool", "content": "Stopped.", "tool_call_id": "call2", "name": "go"}));
}

#[test]
fn answering_when_no_call_is_open_leaves_the_reply_open_to_an_interrupt() {
    let host = host();
    let session = host.session();
    session.answer_open_calls("Stopped.").unwrap();
    host.submit(in_session(session.id(), chat(&[ASK], 5))).unwrap();
    assert_eq!(session.answer_open_calls("Stopped.").unwrap_err().kind, ErrorKind::Busy);
    host.finish();
    session.answer_open_calls("Stopped.").unwrap();
    session.interrupt("No").unwrap();
    assert_goes_on_from(&host, session.id(), &[ASK, ("assistant", "No")]);
}

#[test]
fn after_tool_results_a_request_keeps_only_what_holds_for_every_reply() {
    let host = host();
    let json = json!([{"type": "function", "function": {"name": "go"}}]).to_string();
    let tools = |choice| Some(Tools { json: json.clone(), choice, parallel: false });
    let lasting = Request { tools: tools(ToolChoice::Auto), state_message: Some("Dusk.".into()), ..chat(&[], 6) };
    let reply_to = |settings: Request, request: Request| {
        let session = with_calls(&host, 1);
        host.configure_session(session, settings).unwrap();
        host.answer_open_calls(session, "You are there.").unwrap();
        let reply = host.run(&in_session(session, request));
        (prompt_text(&host, &reply), reply.tokens, host.session_info(session).unwrap().messages)
    };
    let again = Request { after_tool_results: true, ..lasting.clone() };
    let object = json!({"messages": [{"role": "assistant", "content": "I"}], "continue_final_message": true});
    let repeats = [
        Request { prompt: chat(&[ASK], 0).prompt, system_message: Some(PERSONA.into()), ..again.clone() },
        Request { reply_start: Some("Well,".into()), regenerate: true, ..again.clone() },
        Request { prompt: Prompt::ChatJson(object.to_string()), ..again.clone() },
        Request { tools: tools(ToolChoice::Required), ..again.clone() },
        Request { tools: tools(ToolChoice::Named("go".into())), ..again.clone() },
    ];
    let expected = reply_to(Request::default(), lasting.clone());
    for request in repeats {
        assert_eq!(reply_to(Request::default(), request), expected);
    }
    let forcing = Request { tools: tools(ToolChoice::Required), ..Request::default() };
    assert_eq!(reply_to(forcing, Request { tools: None, ..again.clone() }), expected);

    let hidden = |request| reply_to(Request::default(), Request { tools: tools(ToolChoice::None), ..request });
    assert_eq!(hidden(again), hidden(lasting));
}

#[test]
fn after_tool_results_is_refused_where_there_are_none() {
    let host = host();
    let again = Request { after_tool_results: true, ..chat(&[ASK], 1) };
    let session = with_calls(&host, 1);
    assert_fails(&host, again.clone(), "after_tool_results needs a session");
    assert_fails(&host, in_session(session, again.clone()), "add the results first");
    let raw = Request { prompt: Prompt::Text("Hi".into()), ..again.clone() };
    assert_fails(&host, in_session(session, raw), "after_tool_results needs a chat");
    let refusal = host.configure_session(session, Request { after_tool_results: true, ..chat(&[], 1) }).unwrap_err();
    assert!(refusal.message.contains("after_tool_results belongs to one turn"), "{refusal:?}");

    host.answer_open_calls(session, "You are there.").unwrap();
    host.add_message(session, Role::User, "(The bell rings.)").unwrap();
    assert_eq!(host.run(&in_session(session, again.clone())).finish, Finish::MaxTokens);
    assert_fails(&host, in_session(session, again), "add the results first");
}

#[test]
fn scoring_reads_the_completed_turns_while_the_character_speaks() {
    let host = host();
    let session = with_persona(&host);
    let first = host.run(&in_session(session, chat(&[ASK], 5)));
    let score =
        |messages: &[(&str, &str)]| Request { continuations: vec!["Yes".into(), "No".into()], ..chat(messages, 0) };
    let question = ("user", "Do you like me?");
    let both =
        host.run_all(&[in_session(session, chat(&[("user", "Well?")], 20)), in_session(session, score(&[question]))]);
    let expected = host.run(&score(&[("system", PERSONA), ASK, ("assistant", &first.text), question]));
    assert_eq!((&both[1].scores, both[1].scores.len()), (&expected.scores, 2));
    assert_eq!(host.session_status(session).unwrap().turns, 2);
}

#[test]
fn bad_input_names_its_cause_and_leaves_the_session_as_it_was() {
    let host = Host::new("llama", |options| options.context_tokens = Some(256));
    let session = with_persona(&host);
    host.add_message(session, Role::User, ASK.1).unwrap();
    let refusals = [
        (host.edit_message(session, 2, "x"), "no message 2; the session has 2"),
        (host.session_message(session, -3).map(drop), "no message -3"),
        (host.session_message(session, i64::MIN).map(drop), "no message"),
        (host.remove_messages(session, 1, usize::MAX), "there are 1"),
        (host.interrupt_session(session, "x"), "no reply to interrupt"),
        (host.add_message(session, Role::Tool, "x"), "lacks a result"),
        (host.set_session_messages(session, vec![json!({"role": "user", "content": "x"}), json!(1)]), "messages[1]"),
        (host.set_session_messages_json(session, "[{"), "not valid JSON"),
        (host.configure_session(session, chat(&[ASK], 1)), "cannot have a prompt"),
        (host.configure_session(session, Request { pin: true, ..chat(&[], 1) }), "pin belongs to one turn"),
    ];
    for (outcome, words) in refusals {
        assert!(outcome.as_ref().is_err_and(|error| error.message.contains(words)), "{words}: {outcome:?}");
    }
    let turn = |request: Request| in_session(session, Request { system_message: Some("Be rude.".into()), ..request });
    assert_fails(&host, turn(Request { regenerate: true, ..chat(&[], 1) }), "no reply to regenerate");
    assert_fails(&host, turn(Request { continue_final_message: true, ..chat(&[], 1) }), "is the assistant's");
    assert_fails(&host, turn(chat(&[("narrator", "x")], 1)), "narrator");
    assert_fails(&host, turn(chat(&[("user", &"z ".repeat(300))], 1)), "too long");
    assert_fails(&host, turn(Request { unix_time: Some(u64::MAX - 1), ..chat(&[], 1) }), "unix_time");
    assert_fails(&host, in_session(host.create_session(), chat(&[], 1)), "the prompt is empty");
    assert_goes_on_from(&host, session, &[("system", PERSONA), ASK]);
}

#[test]
fn a_template_that_wants_alternating_roles_gets_them_and_loses_no_text() {
    let strict = "{{ messages[0].content }}{% for m in messages[1:] %}\
           {% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('roles must alternate') }}{% endif %}\
           [{{ m.role }}]{{ m.content }}{% endfor %}";
    let host = Host::new("llama", |options| options.chat_template = Some(strict.into()));
    let session = with_persona(&host);
    let prompt = || host.detokenize(&host.prompt_tokens(in_session(session, chat(&[], 1))).unwrap(), true).unwrap();
    host.add_message(session, Role::Assistant, "Welcome.").unwrap();
    assert_eq!(prompt(), format!("{PERSONA}[user]...[assistant]Welcome.[user]..."));
    for (role, text) in
        [(Role::Assistant, "Sit."), (Role::User, "(A bell.)"), (Role::System, "Rain."), (Role::User, "Hi.")]
    {
        host.add_message(session, role, text).unwrap();
    }
    assert_eq!(prompt(), format!("{PERSONA}[user]...[assistant]Welcome.\n\nSit.[user](A bell.)\n\nRain.\n\nHi."));
}

#[test]
fn the_host_can_fix_the_date_and_a_session_keeps_its_own() {
    let template = "{{ messages[0].content }} {{ strftime_now('%d %B %Y') }} {{ unix_time }}";
    let host = Host::new("llama", |options| options.chat_template = Some(template.into()));
    let prompt = |request: Request| host.detokenize(&host.prompt_tokens(request).unwrap(), true).unwrap();
    let dated = prompt(Request { unix_time: Some(1_709_210_096), ..chat(&[("user", "When?")], 1) });
    assert_eq!(dated, "When? 29 February 2024 1709210096");

    let session = host.create_session();
    let created = host.session_status(session).unwrap().unix_time;
    let saved = host.save_session(session, false).unwrap();
    while prompt(chat(&[ASK], 1)).ends_with(&created.to_string()) {
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    for session in [session, host.restore_session(&saved).unwrap()] {
        assert!(prompt(in_session(session, chat(&[ASK], 1))).ends_with(&format!(" {created}")));
    }
}

#[test]
fn lines_in_a_row_are_dropped_to_fit() {
    let host = Host::new("llama", |options| options.context_tokens = Some(256));
    let session = with_persona(&host);
    for line in 0..9 {
        host.add_message(session, Role::Assistant, &format!("Line {line} is about the weather and the road.")).unwrap();
    }
    let got = host.run(&in_session(session, Request { drop_old_turns: true, ..chat(&[], 10) }));
    let prompt = prompt_text(&host, &got);
    assert!(prompt.contains(PERSONA) && prompt.contains("Line 8") && !prompt.contains("Line 0"), "{prompt}");
}

#[test]
fn a_long_chat_drops_turns_in_batches_and_as_one_request_would() {
    const CONTEXT: usize = 1024;
    let host = Host::new("llama", |options| options.context_tokens = Some(CONTEXT));
    let session = with_persona(&host);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut cuts = Vec::new();
    for turn in 0..300 {
        host.add_message(session, Role::User, &format!("{turn} {}", "z".repeat(rng.usize(..12)))).unwrap();
        let next = Request { drop_old_turns: true, ..chat(&[], 24) };
        let tokens = host.prompt_tokens(in_session(session, next.clone())).unwrap();
        let messages = host.session_info(session).unwrap().messages;
        let whole = Request { prompt: Prompt::Chat(Chat { messages, ..Chat::default() }), ..next };
        assert_eq!(tokens, host.prompt_tokens(whole).unwrap());
        let text = host.detokenize(&tokens, true).unwrap();
        let first: usize = text.split("user\n").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
        assert!(tokens.len() <= CONTEXT - 24 && (first == 0 || tokens.len() >= CONTEXT * 3 / 4 - 24), "turn {turn}");
        cuts.push(first);
        host.add_message(session, Role::Assistant, "Aye.").unwrap();
    }
    assert!(cuts.is_sorted());
    cuts.dedup();
    // A quarter of the context is about seven turns.
    assert!((30..=75).contains(&cuts.len()), "{cuts:?}");
}

#[test]
fn a_long_chain_of_calls_keeps_its_question_and_loses_its_oldest_calls() {
    let host = Host::new("llama", |options| options.context_tokens = Some(1024));
    let prompt_after = |calls: usize, ending: &[serde_json::Value]| {
        let mut messages =
            vec![json!({"role": "user", "content": "Hello."}), json!({"role": "user", "content": ASK.1})];
        for call in 0..calls {
            let function = json!({"name": "look", "arguments": "{}"});
            messages.push(json!({"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}));
            messages.push(json!({"role": "tool", "tool_call_id": "a", "content": format!("Room {call} is taken.")}));
        }
        messages.extend_from_slice(ending);
        let prompt = Prompt::Chat(Chat { messages, ..Chat::default() });
        let got = host.run(&Request { prompt, drop_old_turns: true, ..chat(&[], 4) });
        (prompt_text(&host, &got), got.dropped_messages)
    };
    for calls in [40, 41, 3000] {
        let (prompt, dropped) = prompt_after(calls, &[]);
        assert!(prompt.contains(ASK.1) && !prompt.contains("Hello"), "{prompt}");
        let kept: Vec<usize> = (0..calls).filter(|call| prompt.contains(&format!("Room {call} "))).collect();
        assert!(kept.len() > 2 && kept == Vec::from_iter(dropped / 2..calls), "{dropped} {kept:?}");
    }
    // An earlier chain goes whole.
    let (prompt, dropped) = prompt_after(40, &[json!({"role": "user", "content": "Never mind."})]);
    assert!(dropped == 82 && !prompt.contains("Room"), "{prompt}");
}

#[test]
fn warming_up_and_scoring_share_the_cut_of_the_next_turn() {
    for max_tokens in [None, Some(200)] {
        let host = Host::new("llama", |options| options.context_tokens = Some(512));
        let session = with_persona(&host);
        host.configure_session(session, Request { max_tokens, drop_old_turns: true, ..Request::default() }).unwrap();
        for line in 0..30 {
            host.add_message(session, Role::User, &format!("Line {line}.")).unwrap();
            let turn = host.prompt_tokens(in_session(session, Request::default())).unwrap();
            let warm_up = Request { max_tokens: Some(0), ..Request::default() };
            let warmed = host.prompt_tokens(in_session(session, warm_up)).unwrap();
            let scoring = Request { continuations: vec!["Aye, that will do.".into()], ..Request::default() };
            assert_eq!(host.run(&in_session(session, scoring)).prompt_tokens, turn);
            // Without the words that open a reply, a warm-up may just fit where the turn does not.
            assert!(turn.starts_with(&warmed) || warmed.len() + 16 > 512 - max_tokens.unwrap_or(128), "line {line}");
        }
    }
}

#[test]
fn a_turn_straight_after_a_cancel_is_never_busy() {
    let host = host();
    host.set_background_duty(Some(100)).unwrap();
    let session = with_persona(&host);
    for round in 0..600 {
        let id = host.submit(in_session(session, chat(&[("user", "Well?")], 1))).unwrap();
        // The cancel is aimed at the moment at which the turn ends by itself.
        while host.status(id).unwrap() == Default::default() {
            std::thread::yield_now();
        }
        let start = std::time::Instant::now();
        while start.elapsed().as_micros() < round % 300 {}
        host.cancel(id).unwrap();
        let status = host.session_status(session).unwrap();
        assert!(!status.is_busy, "round {round}");
        let finish = loop {
            match host.poll_completed() {
                Some(completion) => break completion.finish,
                None => drop(host.wait(std::time::Duration::from_millis(10))),
            }
        };
        assert_eq!(status.turns, usize::from(finish.is_complete()), "round {round}: {finish:?}");
        host.rewind_session(session, 0).unwrap();
    }
}

#[test]
fn an_interrupt_cannot_keep_a_turn_that_was_refused() {
    let host = Host::new("llama", |options| options.context_tokens = Some(256));
    let session = with_persona(&host);
    assert_fails(&host, in_session(session, chat(&[("user", &"No. ".repeat(200))], 4)), "too long");
    assert!(host.interrupt_session(session, "").unwrap_err().message.contains("refused"));
    assert_goes_on_from(&host, session, &[("system", PERSONA)]);
}

#[test]
fn a_first_turns_system_message_joins_the_persona_that_a_call_has_set() {
    let host = host();
    let session = with_persona(&host);
    let note = ("system", "It rains.");
    for _ in 0..2 {
        let id = host.submit(in_session(session, chat(&[note, ASK], 4))).unwrap();
        host.cancel(id).unwrap();
        host.finish();
    }
    assert_goes_on_from(&host, session, &[("system", PERSONA), note]);
    host.rewind_session(session, 0).unwrap();
    assert_goes_on_from(&host, session, &[("system", PERSONA)]);
}

#[test]
fn bad_json_is_named_as_the_cause_whatever_the_settings() {
    let host = host();
    let session = host.create_session();
    let tools = Tools { json: "[]".into(), choice: ToolChoice::None, parallel: false };
    let settings = Request { tools: Some(tools), drop_old_turns: true, ..Request::default() };
    host.configure_session(session, settings).unwrap();
    assert_fails(&host, in_session(session, Request::new(Prompt::ChatJson("[{".into()))), "not valid JSON");
}

#[test]
fn no_save_holds_text_that_was_edited_out() {
    const SECRET: &str = "My real name is on the ledger.";
    type Edit = fn(&Host, SessionId) -> engine::Result<()>;
    let edits: [Edit; 3] = [
        |host, session| host.edit_message(session, 1, "Hello."),
        |host, session| host.remove_messages(session, 1, 2),
        |host, session| host.set_session_messages(session, vec![json!({"role": "system", "content": PERSONA})]),
    ];
    for edit in edits {
        let host = host();
        let session = with_persona(&host);
        host.run(&in_session(session, chat(&[("user", SECRET)], 4)));
        edit(&host, session).unwrap();
        let restored = host.restore_session(&host.save_session(session, true).unwrap()).unwrap();
        let text = host.detokenize(&host.session_info(restored).unwrap().tokens, true).unwrap();
        assert!(text.contains(PERSONA) && !text.contains("My"), "{text}");
    }
}

#[test]
fn an_interrupt_after_a_cancel_keeps_the_turns_kv_for_a_save() {
    let host = host();
    let session = with_persona(&host);
    let id = host.submit(in_session(session, chat(&[ASK], 30))).unwrap();
    host.steps(4);
    host.cancel(id).unwrap();
    let cancelled = host.finish().remove(0);
    host.interrupt_session(session, "That").unwrap();
    assert!(host.session_info(session).unwrap().tokens.starts_with(&cancelled.prompt_tokens));
}
