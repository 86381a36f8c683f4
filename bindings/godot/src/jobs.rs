//! An engine node's own requests: lone replies, embeddings, saves and restores.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use engine::{Completion, RequestId, Saved};
use engine_wire::{Purpose, Wanted};
use godot::prelude::*;
use serde_json::{Map, Value};

use crate::actions::NOT_COMPLETED;
use crate::character::LanguageCharacter;
use crate::conversation::{AwaitedSnapshot, OpenSession, Snapshot};
use crate::loaded::{Availability, Loaded};
use crate::promise::{Promise, failure, result_of, success};
use crate::recall::embedding_request;

/// The keys of a save: the library's bytes, and for each character its facts.
const SESSIONS: &str = "sessions";
const FACTS: &str = "facts";

pub enum Work {
    Generate(Map<String, Value>),
    Embed(String),
    Save(Save),
    Restore { bytes: Vec<u8>, restore: Restore },
}

pub struct Save {
    characters: Vec<Gd<LanguageCharacter>>,
    snapshots: Vec<AwaitedSnapshot>,
    with_kv: bool,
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
    Save(Save),
    Restore(Restore),
}

impl Work {
    pub fn save(mut characters: Vec<Gd<LanguageCharacter>>, with_kv: bool) -> Self {
        let snapshots = characters.iter_mut().map(|character| character.bind_mut().order_snapshot()).collect();
        Self::Save(Save { characters, snapshots, with_kv })
    }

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
            Self::Save(save) => Ok((save.submit(loaded)?, Expected::Save(save))),
            Self::Restore { bytes, restore } => {
                Ok((engine.submit_restore(Saved::Bytes(bytes))?, Expected::Restore(restore)))
            }
        }
    }
}

impl Save {
    /// Takes the snapshots that no restore holds up. Returns whether none is left to wait for.
    fn take_snapshots(&mut self, loaded: &Rc<Loaded>) -> bool {
        let mut has_all = true;
        for (character, snapshot) in self.characters.iter_mut().zip(&self.snapshots) {
            if snapshot.get().is_none() && character.is_instance_valid() {
                character.bind_mut().catch_up(loaded);
                has_all &= snapshot.get().is_some();
            }
        }
        has_all
    }

    fn snapshots(&self) -> Result<Vec<&Snapshot>> {
        let mut snapshots = Vec::new();
        for awaited in &self.snapshots {
            let taken = awaited.get().context("a character was freed before it could be saved")?;
            snapshots.push(taken.as_ref().map_err(|error| anyhow!("{error:#}"))?);
        }
        Ok(snapshots)
    }

    fn submit(&self, loaded: &Rc<Loaded>) -> Result<RequestId> {
        let mut sessions = Vec::new();
        for snapshot in self.snapshots()? {
            let id = snapshot.session.id_in(loaded);
            sessions.push(id.context("a character was given another engine before it could be saved")?);
        }
        Ok(loaded.engine.submit_save(&sessions, self.with_kv, None)?)
    }

    fn complete(&self, completion: Completion) -> Result<VarDictionary> {
        let done = completion.into_result()?;
        let facts: VarArray = self.snapshots()?.iter().map(|snapshot| snapshot.facts.to_variant()).collect();
        Ok(saved(&done.saved, &facts))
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
                character.bind_mut().take_restored(loaded, Snapshot { session, facts }, &self.token);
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
    /// They wait for the model, or for a restore.
    unsubmitted: Vec<(Promise, Work)>,
    running: HashMap<RequestId, (Promise, Expected)>,
    refused: Vec<(Promise, VarDictionary)>,
}

impl Jobs {
    pub fn add(&mut self, work: Result<Work>, availability: &Availability) -> Signal {
        let promise = Promise::new();
        let signal = promise.signal();
        match work {
            Ok(work) => self.unsubmitted.push((promise, work)),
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
            Expected::Save(save) => save.complete(completion).unwrap_or_else(failure),
            Expected::Restore(restore) => restore.complete(completion, loaded).map_or_else(failure, |()| success()),
        };
        Some((promise, result))
    }

    fn submit_all(&mut self, availability: &Availability) {
        let Some(loaded) = availability.as_ref().map(Option::as_ref).transpose() else { return };
        for (promise, mut work) in std::mem::take(&mut self.unsubmitted) {
            let must_wait = match &mut work {
                Work::Generate(_) | Work::Embed(_) => false,
                Work::Save(save) => loaded.is_ok_and(|loaded| !save.take_snapshots(loaded)),
                // One at a time, so that they end in the order of their calls.
                Work::Restore { .. } => self.running.values().any(|(_, other)| matches!(other, Expected::Restore(_))),
            };
            if must_wait {
                self.unsubmitted.push((promise, work));
                continue;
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
