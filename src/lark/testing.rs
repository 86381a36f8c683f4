//! Runs a grammar with a token for each byte, for tests of what it allows.

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{ParserFactory, TokenParser};

pub struct Language {
    start: TokenParser,
}

impl Language {
    pub fn of(lark: &str) -> Self {
        let mut factory = ParserFactory::new(&ApproximateTokEnv::single_byte_env(), Default::default(), &[]).unwrap();
        factory.quiet().limits_mut().max_items_in_row = 8000;
        let parser = factory.create_parser(TopLevelGrammar::from_lark(lark.to_owned()));
        let mut start = parser.unwrap_or_else(|cause| panic!("{cause:#}\n{lark}"));
        start.start_without_prompt();
        Self { start }
    }

    /// Whether a reply can be this text.
    pub fn has(&self, text: &str) -> bool {
        let mut parser = self.start.clone();
        let mut takes = |byte: u8| {
            let token = byte.into();
            parser.validate_token(token).unwrap_or(false) && parser.consume_token(token).is_ok()
        };
        text.bytes().all(&mut takes) && parser.is_accepting()
    }

    /// A random reply, which leans towards closing what is open. `None` if it grows too long.
    pub fn sample(&self, rng: &mut fastrand::Rng) -> Option<String> {
        let mut parser = self.start.clone();
        let mut text = Vec::new();
        while text.len() < 2000 {
            if parser.check_stop().unwrap() {
                return Some(String::from_utf8(text).unwrap());
            }
            let allowed = parser.compute_mask().unwrap().to_list();
            let is_closing = |token: &u32| *token > 255 || b"\"]}@".contains(&(*token as u8));
            let closing: Vec<u32> = allowed.iter().copied().filter(is_closing).collect();
            let choices = if !closing.is_empty() && rng.u8(..4) == 0 { closing } else { allowed };
            let token = rng.choice(choices).unwrap();
            parser.consume_token(token).unwrap();
            text.extend(u8::try_from(token).ok());
        }
        None
    }
}
