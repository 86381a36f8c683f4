//! Streamed replies: whole characters, and stop strings.

use engine::text::{ReplyText, Text};

use crate::support::{Folder, PLAIN, WITH_SPECIAL};

/// The final text and whether a stop string matched. What was settled on the way must all be part of it.
fn stream(text: &Text, tokens: &[u32], stops: &[&str]) -> (String, bool) {
    let mut reply = ReplyText::new(stops.iter().map(|&stop| stop.to_owned()).collect(), tokens.len(), true);
    let mut shown = String::new();
    let has_stopped = tokens.iter().any(|&token| {
        let has_stopped = reply.push(text, token);
        assert!(reply.settled().starts_with(&shown), "{shown:?} was taken back");
        reply.settled().clone_into(&mut shown);
        has_stopped
    });
    reply.finish();
    assert!(reply.settled().starts_with(&shown), "{shown:?} was taken back");
    (reply.settled().to_owned(), has_stopped)
}

#[test]
fn a_character_appears_with_its_last_byte() {
    for name in ["byte-level", "gemma"] {
        let text = Folder::with_tokenizer(name).text();
        let tokens = text.encode("🦙하", PLAIN).unwrap();
        let mut reply = ReplyText::new(Vec::new(), 8, true);
        let shown = tokens.iter().map(|&token| (reply.push(&text, token), reply.settled().to_owned()).1);
        assert_eq!(shown.collect::<Vec<_>>(), ["", "", "", "🦙", "🦙", "🦙", "🦙하"]);
        assert_eq!(stream(&text, &tokens[..6], &[]).0, "🦙\u{FFFD}");
    }
}

#[test]
fn any_tokens_stream_to_what_they_decode_to() {
    let mut random = fastrand::Rng::with_seed(1);
    for name in ["byte-level", "prepend"] {
        let text = Folder::with_tokenizer(name).text();
        for _ in 0..2000 {
            let tokens: Vec<u32> = (0..random.usize(..12)).map(|_| random.u32(..336)).collect();
            assert_eq!(stream(&text, &tokens, &[]).0, text.decode(&tokens, false), "{tokens:?}");
        }
    }
}

#[test]
fn a_match_is_never_shown_and_a_near_match_is_released() {
    let text = Folder::new("llama").text();
    let alphabet = "ABCDEFGHIJKLMNOPQ";
    let tokens = text.encode(alphabet, PLAIN).unwrap();
    assert_eq!(stream(&text, &tokens, &["KLMNO"]), ("ABCDEFGHIJ".into(), true));
    assert_eq!(stream(&text, &tokens, &["KLMX", "PQR", ""]), (alphabet.into(), false));

    let mut reply = ReplyText::new(vec!["KLMX".into()], 17, true);
    let shown: Vec<usize> =
        tokens[9..14].iter().map(|&token| (reply.push(&text, token), reply.settled().len()).1).collect();
    assert_eq!(shown, [1, 1, 1, 1, 5]);
}

#[test]
fn stop_strings_cut_where_a_plain_search_would() {
    let text = Folder::new("llama").text();
    let mut random = fastrand::Rng::with_seed(2);
    let mut words = |most: usize| -> String {
        (0..random.usize(1..=most)).map(|_| random.choice(["a", "a", "aa", " the", "e", "é"]).unwrap()).collect()
    };
    for _ in 0..3000 {
        let reply = words(14);
        let stops = [words(4), words(6)];
        let tokens = text.encode(&reply, PLAIN).unwrap();
        let cut = (1..=tokens.len()).find_map(|count| {
            let so_far = text.decode(&tokens[..count], false);
            stops.iter().filter_map(|stop| so_far.find(stop)).min()
        });
        let expected = (reply[..cut.unwrap_or(reply.len())].to_owned(), cut.is_some());
        assert_eq!(stream(&text, &tokens, &[&stops[0], &stops[1]]), expected, "{reply:?} with {stops:?}");
    }
}

#[test]
fn only_a_reply_that_starts_a_text_drops_sentencepieces_space() {
    let text = Folder::with_tokenizer("prepend").text();
    for (starts_text, expected) in [(true, "the inn"), (false, " the inn")] {
        let mut reply = ReplyText::new(Vec::new(), 8, starts_text);
        assert!(!text.encode("the inn", WITH_SPECIAL).unwrap().iter().any(|&token| reply.push(&text, token)));
        assert_eq!(reply.settled(), expected);
    }
}
