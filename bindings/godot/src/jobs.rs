//! An engine node's own requests: lone replies, embeddings, saves and restores.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use engine::{Completion, RequestId, Saved};
use engine_wire::{Purpose, Wanted};
use godot::prelude::*;
use serde_json::{Map, Value};

use crate::actions::NOT_COMPLETED;
use crate::character::LanguageCharacter;
use crate::conversation::OpenSession;
use crate::loaded::{Availability, Loaded};
use crate::promise::{Promise, failure, result_of, success};
use crate::recall::embedding_request;

/// The keys of a save: the library's bytes, and for each character its facts.
const SESSIONS: &str = "sessions";
const FACTS: &str = "facts";

pub enum Work {
    Generate(Map<String, Value>),
    Embed(String),
    Save { characters: Vec<Gd<LanguageCharacter>>, with_kv: bool },
    Restore { bytes: Vec<u8>, restore: Restore },
}

pub struct Restore {
    characters: Vec<Gd<LanguageCharacter>>,
    facts: Vec<PackedStringArray>,
    /// The characters wait until it is dropped.
    token: Rc<()>,
}

/// How to make a result of a completion.
enum Expected {
    Reply(Wanted),
    Save { facts: VarArray },
    Restore(Restore),
}

impl Work {
    pub fn restore(mut characters: Vec<Gd<LanguageCharacter>>, saved: &VarDictionary) -> Result<Self> {
        let read = || {
            let bytes = saved.get(SESSIONS)?.try_to::<PackedByteArray>().ok()?;
            let facts = saved.get(FACTS)?.try_to::<AnyArray>().ok()?;
            let facts = facts.iter_shared().map(|facts| facts.try_to().ok()).collect::<Option<Vec<_>>>()?;
            Some((bytes.to_vec(), facts))
        };
        let (bytes, facts) = read().context("this is not the `saved` of a result of save_characters")?;
        check_count(facts.len(), characters.len())?;
        let token = Rc::new(());
        for character in &mut characters {
            character.bind_mut().begin_restore(&token);
        }
        Ok(Self::Restore { bytes, restore: Restore { characters, facts, token } })
    }

    fn submit(self, loaded: &Rc<Loaded>) -> Result<(RequestId, Expected)> {
        let engine = &loaded.engine;
        let submit = |request| {
            let expected = Expected::Reply(Wanted::by(&request));
            Ok((engine.submit(request)?, expected))
        };
        match self {
            Self::Generate(fields) => submit(loaded.read_request(fields, Purpose::Alone)?),
            Self::Embed(text) => submit(embedding_request(engine, text)),
            Self::Save { characters, with_kv } => {
                let mut sessions = Vec::new();
                let mut facts = VarArray::new();
                for mut character in characters {
                    ensure!(character.is_instance_valid(), "a character was freed before it could be saved");
                    let mut character = character.bind_mut();
                    sessions.push(character.session_to_save(loaded));
                    facts.push(&character.facts.to_variant());
                }
                Ok((engine.submit_save(&sessions, with_kv, None)?, Expected::Save { facts }))
            }
            Self::Restore { bytes, restore } => {
                Ok((engine.submit_restore(Saved::Bytes(bytes))?, Expected::Restore(restore)))
            }
        }
    }
}

impl Restore {
    fn complete(self, completion: Completion, loaded: &Rc<Loaded>) -> Result<()> {
        let ids = completion.into_result()?.sessions;
        let sessions: Vec<_> = ids.iter().map(|&id| OpenSession::new(loaded, id)).collect();
        check_count(sessions.len(), self.characters.len())?;
        // The save may have been made while an action ran.
        for id in ids {
            loaded.engine.answer_open_calls(id, NOT_COMPLETED)?;
        }
        for ((mut character, session), facts) in self.characters.into_iter().zip(sessions).zip(self.facts) {
            if character.is_instance_valid() {
                character.bind_mut().take_restored(session, facts, &self.token);
            }
        }
        Ok(())
    }
}

fn check_count(saved: usize, given: usize) -> Result<()> {
    ensure!(saved == given, "the save holds {saved} characters, but {given} were given");
    Ok(())
}

#[derive(Default)]
pub struct Jobs {
    /// They wait for the model, or behind a save that waits for a restore.
    unsubmitted: VecDeque<(Promise, Work)>,
    running: HashMap<RequestId, (Promise, Expected)>,
    refused: Vec<(Promise, VarDictionary)>,
}

impl Jobs {
    pub fn add(&mut self, work: Result<Work>, availability: &Availability) -> Signal {
        let promise = Promise::new();
        let signal = promise.signal();
        match work {
            Ok(work) => self.unsubmitted.push_back((promise, work)),
            Err(error) => self.refused.push((promise, failure(error))),
        }
        // At once, so that a save holds the characters as they are now.
        self.submit_all(availability);
        signal
    }

    pub fn is_empty(&self) -> bool {
        self.unsubmitted.is_empty() && self.running.is_empty() && self.refused.is_empty()
    }

    pub fn take_results(&mut self, availability: &Availability) -> Vec<(Promise, VarDictionary)> {
        self.submit_all(availability);
        let mut results = std::mem::take(&mut self.refused);
        if let Ok(Some(loaded)) = availability {
            results.extend(std::iter::from_fn(|| self.next_result(loaded)));
        }
        results
    }

    fn next_result(&mut self, loaded: &Rc<Loaded>) -> Option<(Promise, VarDictionary)> {
        let completion = loaded.engine.poll_completed()?;
        let (promise, expected) = self.running.remove(&completion.id)?;
        let result = match expected {
            Expected::Reply(wanted) => result_of(&completion, wanted),
            Expected::Save { facts } => {
                completion.into_result().map_or_else(failure, |done| saved(&done.saved, &facts))
            }
            Expected::Restore(restore) => restore.complete(completion, loaded).map_or_else(failure, |()| success()),
        };
        Some((promise, result))
    }

    fn submit_all(&mut self, availability: &Availability) {
        let Some(loaded) = availability.as_ref().map(Option::as_ref).transpose() else { return };
        while let Some((promise, work)) = self.unsubmitted.pop_front() {
            // It would save the characters as they were before the restore.
            let is_restoring = || self.running.values().any(|(_, expected)| matches!(expected, Expected::Restore(_)));
            if matches!(work, Work::Save { .. }) && is_restoring() {
                return self.unsubmitted.push_front((promise, work));
            }
            let submitted = loaded.map_err(|error| anyhow!("{error}")).and_then(|loaded| work.submit(loaded));
            match submitted {
                Ok((id, expected)) => _ = self.running.insert(id, (promise, expected)),
                Err(error) => self.refused.push((promise, failure(error))),
            }
        }
    }
}

fn saved(bytes: &[u8], facts: &VarArray) -> VarDictionary {
    let mut saved = VarDictionary::new();
    saved.set(SESSIONS, &PackedByteArray::from(bytes));
    saved.set(FACTS, facts);
    let mut result = success();
    result.set("saved", &saved);
    result
}
