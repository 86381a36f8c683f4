//! Filters one reply: which of its tokens are held, which are released, and where it must choose again.
//!
//! Tokens are released only up to a place where no phrase is under way. So the released text is clean however the
//! reply goes on or ends, and a phrase always lies within the held tokens. Positions count the reply's tokens.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::characters::Reading;
use super::list::{MAX_PHRASE_BYTES, PhraseList};
use super::scan::{Cursor, Found, Passage, Scanned};
use crate::Error;
use crate::error::error;
use crate::sample::Mask;
use crate::text::Text;

const READINGS: [Reading; 2] = [Reading::Plain, Reading::Json];
/// A grammar may force a phrase some way after the choice that leads to it, so this many choices stay held.
const HELD_CHOICES: usize = 8;
/// The most times that tokens are taken back before the reply gets further than it has been.
const MOST_TRIES: usize = 256;
/// The most times that a reply goes back to a choice before the phrase. It may get further each time and meet the same
/// phrase again, as when a schema requires a banned key after a number.
const MOST_DETOURS: usize = 64;
/// Taking a word back wastes two passes. From a reply's second phrase on, tokens that spell a phrase by themselves are
/// ruled out beforehand for this many positions, which keeps the waste on such words under 2%.
const WARY_TOKENS: usize = 128;
/// Room that is set aside, so that a steady pass allocates nothing.
const RESERVED_HELD_TOKENS: usize = 256;
const RESERVED_BYTES_A_TOKEN: usize = 8;
const PROMPT_BYTES: usize = 2 * MAX_PHRASE_BYTES;

/// What the replies of one request share.
pub struct FilterSettings {
    pub list: Arc<PhraseList>,
    pub stops: Vec<String>,
    /// See [`Passage::wording`].
    pub wording: Vec<&'static str>,
    /// Tokens whose bias is minus infinity. They are no way round a phrase.
    pub forbidden_tokens: BTreeSet<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    GoesOn,
    /// The token ends the reply.
    Chosen,
    /// There is no room for another token.
    Cut,
}

/// How much choice the model has at a position.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freedom {
    Forced,
    /// As among a grammar's options, or the digits of a number.
    Options,
    /// As within a string.
    Prose,
}

impl Freedom {
    /// Under a grammar that allows this many tokens.
    pub fn of(allowed: usize, vocabulary: usize) -> Self {
        match allowed {
            1 => Self::Forced,
            _ if 3 * allowed < vocabulary => Self::Options,
            _ => Self::Prose,
        }
    }
}

pub struct NewToken<'a> {
    pub id: u32,
    /// Empty for a token that is structure and not text.
    pub bytes: &'a [u8],
    pub freedom: Freedom,
    /// Whether a stop string after it is sure to end the reply.
    pub heeds_stops: bool,
    /// Whether a grammar may force text after it.
    pub is_constrained: bool,
    pub ending: Ending,
}

pub enum Verdict {
    /// The reply stands. If it ends here, it ends with its released tokens.
    Keep,
    /// The reply goes on from this many tokens.
    TakeBack {
        len: usize,
    },
    Fail(Error),
}

/// The reply as it is after one of its tokens.
#[derive(Clone, Copy)]
struct Checkpoint {
    token: u32,
    freedom: Freedom,
    /// Where the token's bytes end.
    end: usize,
    ends_at_seam: bool,
    /// How far each of the [`READINGS`] is clean.
    cursors: [Cursor; 2],
    stops_from: Option<usize>,
}

impl Checkpoint {
    fn was_chosen(&self) -> bool {
        self.freedom != Freedom::Forced
    }

    fn is_clean(&self) -> bool {
        self.cursors.iter().all(|cursor| cursor.offset == self.end)
    }
}

/// A token that may not come at a position, after the tokens that are now before it.
struct Refusal {
    position: usize,
    token: u32,
    /// Whether every way on from it is known to fail. If not, it only began a phrase once.
    is_proven: bool,
    /// Whether the token ended a string, which a plain quote is to do in its place.
    wants_quote: bool,
}

pub struct ReplyFilter {
    settings: Arc<FilterSettings>,
    /// The end of the prompt, and then the reply.
    bytes: Vec<u8>,
    /// One more than the bytes.
    seams: Vec<bool>,
    reply_start: usize,
    released: usize,
    last_released: Checkpoint,
    held: Vec<Checkpoint>,
    /// In order of position.
    refusals: Vec<Refusal>,
    /// Set where refusing the first tokens of phrases has left none. Their last ones are then refused instead.
    is_thorough: bool,
    /// The request's item that was last found.
    last_item: Option<usize>,
    wary_until: usize,
    furthest: usize,
    tries: usize,
    detours: usize,
}

impl ReplyFilter {
    /// `continued` is the prompt if the reply goes on with its text, and otherwise empty.
    pub fn new(settings: Arc<FilterSettings>, continued: &[u32], text: &Text, expected_tokens: usize) -> Self {
        let mut bytes = Vec::with_capacity(Self::reserved_bytes(expected_tokens));
        let pieces = continued.iter().rev().map(|&token| text.token_bytes(token)).take_while(|piece| !piece.is_empty());
        bytes.extend(pieces.flat_map(|piece| piece.iter().rev()).take(PROMPT_BYTES));
        bytes.reverse();
        let mut seams = Vec::with_capacity(bytes.capacity());
        seams.resize(bytes.len(), false);
        // The reply is also read without its prompt.
        seams.push(true);
        let start = Checkpoint {
            token: 0,
            freedom: Freedom::Forced,
            end: bytes.len(),
            ends_at_seam: true,
            cursors: [Cursor::START; 2],
            stops_from: None,
        };
        Self {
            settings,
            reply_start: bytes.len(),
            bytes,
            seams,
            released: 0,
            last_released: start,
            held: Vec::with_capacity(RESERVED_HELD_TOKENS),
            refusals: Vec::new(),
            is_thorough: false,
            last_item: None,
            wary_until: 0,
            furthest: 0,
            tries: 0,
            detours: 0,
        }
    }

    fn reserved_bytes(expected_tokens: usize) -> usize {
        PROMPT_BYTES + expected_tokens * RESERVED_BYTES_A_TOKEN
    }

    /// About what [`ReplyFilter::new`] takes.
    pub fn bytes_needed(expected_tokens: usize) -> usize {
        2 * Self::reserved_bytes(expected_tokens) + RESERVED_HELD_TOKENS * size_of::<Checkpoint>()
    }

    /// How many of the reply's tokens are there for good.
    pub fn released(&self) -> usize {
        self.released
    }

    fn len(&self) -> usize {
        self.released + self.held.len()
    }

    fn last(&self) -> Checkpoint {
        *self.held.last().unwrap_or(&self.last_released)
    }

    fn refusals_at(&self, position: usize) -> impl Iterator<Item = &Refusal> + Clone {
        self.refusals.iter().rev().take_while(move |refusal| refusal.position == position)
    }

    /// Whether [`ReplyFilter::narrow`] has anything to do at a position that has no token yet.
    pub fn narrows(&self, position: usize) -> bool {
        position < self.wary_until || self.refusals_at(position).next().is_some()
    }

    /// Takes the tokens that would be taken back out of a mask. It never empties one: a refused token that is picked
    /// all the same shows a dead end.
    pub fn narrow(&self, position: usize, mask: &mut Mask) {
        let FilterSettings { list, forbidden_tokens, .. } = &*self.settings;
        mask.remove_unless_all(forbidden_tokens.iter().copied());
        mask.remove_unless_all(self.refusals_at(position).map(|refusal| refusal.token));
        if let Some(quote) = list.quote_token
            && self.refusals_at(position).any(|refusal| refusal.wants_quote)
        {
            mask.keep_only(quote);
        }
        // Also after a letter, or a model that may not write " Paris" would write "ofParis".
        mask.remove_unless_all(list.spelling_tokens.iter().copied());
    }

    /// Takes the reply's next token.
    pub fn push(&mut self, token: NewToken) -> Verdict {
        let position = self.len();
        if self.refusals_at(position).any(|refusal| refusal.token == token.id) {
            return self.leave_dead_end(position);
        }
        if position >= self.furthest {
            self.furthest = position + 1;
            self.tries = 0;
        }
        let found = self.hold_and_scan(&token);
        match (found, token.ending) {
            (Some(found), ending) => return self.take_phrase_back(&found, ending),
            (None, Ending::GoesOn) if token.is_constrained => self.release_clean(self.before_held_choices()),
            (None, _) => self.release_clean(self.held.len()),
        }
        Verdict::Keep
    }

    fn hold_and_scan(&mut self, token: &NewToken) -> Option<Found> {
        self.bytes.extend(token.bytes);
        self.seams.resize(self.bytes.len() + 1, false);
        self.seams[self.bytes.len()] = token.bytes.is_empty();
        let before = self.last();
        let mut after = Checkpoint {
            token: token.id,
            freedom: token.freedom,
            end: self.bytes.len(),
            ends_at_seam: token.bytes.is_empty(),
            cursors: before.cursors,
            stops_from: before.stops_from.or(token.heeds_stops.then_some(self.bytes.len())),
        };
        let mut first_found = None;
        for (reading, cursor) in READINGS.into_iter().zip(&mut after.cursors) {
            let passage = Passage {
                bytes: &self.bytes,
                reading,
                is_final: token.ending != Ending::GoesOn,
                seams: &self.seams,
                reply_start: self.reply_start,
                stops: &self.settings.stops,
                stops_from: after.stops_from,
                wording: &self.settings.wording,
            };
            match self.settings.list.scan(&passage, *cursor) {
                Scanned::CleanUpTo(clean) => *cursor = clean,
                Scanned::Found(found) => first_found = first_found.or(Some(found)),
            }
        }
        self.held.push(after);
        first_found
    }

    /// How many of the held tokens come before the choices that a grammar may yet make the reply go back to.
    fn before_held_choices(&self) -> usize {
        let choices = self.held.iter().enumerate().rev().filter(|(_, held)| held.was_chosen());
        choices.take(HELD_CHOICES).last().map_or(self.held.len(), |(index, _)| index)
    }

    /// Releases as many of the first `most` held tokens as leave no phrase under way.
    fn release_clean(&mut self, most: usize) {
        let Some(last) = self.held[..most].iter().rposition(Checkpoint::is_clean) else { return };
        self.last_released = self.held[last];
        self.held.drain(..=last);
        self.released += last + 1;
        self.refusals.retain(|refusal| refusal.position >= self.released);
        self.is_thorough &= !self.refusals.is_empty();
    }

    fn take_phrase_back(&mut self, found: &Found, ending: Ending) -> Verdict {
        // The phrase's tokens, up to the one which shows that it has ended.
        let first = self.held.partition_point(|held| held.end <= found.bytes.start);
        let shows_end = |held: &Checkpoint| held.end > found.bytes.end || held.ends_at_seam;
        let last = self.held.iter().position(|held| held.end >= found.bytes.end && shows_end(held));
        let mut choices = (first..=last.unwrap_or(self.held.len() - 1)).filter(|&index| self.held[index].was_chosen());
        let first_choice = choices.next();
        let last_choice = choices.next_back().or(first_choice);
        let is_repeat = self.last_item.replace(found.item).is_some();
        let Some(choice) = (if self.is_thorough { last_choice } else { first_choice }) else {
            if ending == Ending::Cut && found.bytes.end == self.bytes.len() {
                // Only the cut has made a whole word of what the grammar forces.
                self.release_clean(first);
                return Verdict::Keep;
            }
            return self.take_detour(first);
        };
        if is_repeat {
            self.wary_until = self.released + choice + WARY_TOKENS;
        }
        self.refuse(Refusal { is_proven: Some(choice) == last_choice, ..self.refusal_of(choice) })
    }

    /// Every token that may come at `position`, which is the next one, has been refused.
    fn leave_dead_end(&mut self, position: usize) -> Verdict {
        if self.refusals_at(position).all(|refusal| refusal.is_proven) {
            return self.take_detour(self.held.len());
        }
        self.refusals.retain(|refusal| refusal.position < position || refusal.is_proven);
        self.is_thorough = true;
        self.go_back(self.held.len())
    }

    /// Refuses the last choice among the first `count` held tokens, from which there is no way on.
    fn take_detour(&mut self, count: usize) -> Verdict {
        self.detours += 1;
        let last_choice = self.held[..count].iter().rposition(Checkpoint::was_chosen);
        let Some(choice) = last_choice.filter(|_| self.detours <= MOST_DETOURS) else { return self.fail() };
        if self.held[choice].freedom == Freedom::Options {
            self.refuse(self.refusal_of(choice))
        } else if self.goes_past_quote(choice) {
            // A token such as `",` has also chosen what follows its string. After a plain quote that is open again.
            self.refuse(Refusal { wants_quote: true, ..self.refusal_of(choice) })
        } else {
            // Refusing the token that ends a string would only put the phrase off, and make the string run on.
            self.fail()
        }
    }

    /// Whether the held token at `index` has a quote before its last byte.
    fn goes_past_quote(&self, index: usize) -> bool {
        let start = self.held[..index].last().unwrap_or(&self.last_released).end;
        self.bytes[start..self.held[index].end].split_last().is_some_and(|(_, rest)| rest.contains(&b'"'))
    }

    fn refusal_of(&self, index: usize) -> Refusal {
        Refusal { position: self.released + index, token: self.held[index].token, is_proven: true, wants_quote: false }
    }

    /// Takes the held tokens back from the refused one, which may not come there again.
    fn refuse(&mut self, refusal: Refusal) -> Verdict {
        let index = refusal.position - self.released;
        self.refusals.retain(|earlier| earlier.position <= refusal.position);
        self.refusals.push(refusal);
        self.go_back(index)
    }

    fn go_back(&mut self, held_count: usize) -> Verdict {
        self.tries += 1;
        if self.tries > MOST_TRIES {
            return self.fail();
        }
        self.held.truncate(held_count);
        let last = self.last();
        self.bytes.truncate(last.end);
        self.seams.truncate(last.end);
        self.seams.push(last.ends_at_seam);
        Verdict::TakeBack { len: self.len() }
    }

    /// The message gives the phrase's index and not its text, since hosts may show messages to their users.
    fn fail(&self) -> Verdict {
        Verdict::Fail(error!(
            InvalidArgument,
            "banned_phrases leaves no token after the reply's first {}: every way on that was tried has a banned phrase, \
             the last of them banned_phrases[{}]; shorten the list, or loosen the constraint, tools or logit_bias",
            self.released,
            self.last_item.expect("a phrase was found")
        ))
    }
}
