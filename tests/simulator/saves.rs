//! Saving and restoring, by the calls that block and by those that complete later.

use std::collections::BTreeMap;
use std::path::PathBuf;

use engine::{Completion, ErrorKind, Finish, RequestId, RestoredKv, Saved, SessionId};
use fastrand::Rng;

use crate::conversation::Conversation;
use crate::sessions::{add, choose};
use crate::setup::one_in;
use crate::world::World;

#[derive(Clone)]
struct Save {
    path: PathBuf,
    conversations: Vec<Conversation>,
}

struct Transfer {
    save: Save,
    is_restore: bool,
    was_cancelled: bool,
}

#[derive(Default)]
pub struct Saves {
    whole: Vec<Save>,
    begun: usize,
    open: BTreeMap<RequestId, Transfer>,
    pub completed: usize,
    /// The most sessions that restores may have opened and not given to the host. A cancelled one closes its own later.
    pub unclaimed_sessions: usize,
}

impl Saves {
    pub fn unfinished(&self) -> usize {
        self.open.len()
    }
}

pub fn save(world: &mut World, rng: &mut Rng) {
    let count = if rng.bool() { 1 } else { 3 };
    let ids: Vec<SessionId> = (0..count).filter_map(|_| choose(world, rng)).collect();
    let with_kv = !one_in(rng, 4);
    world.saves.begun += 1;
    let path = world.setup.folder.path().join(format!("save-{}", world.saves.begun));
    world.journal.note(format!("save {ids:?} as {:?}, with KV: {with_kv}", path.file_name()));
    let save = Save { path, conversations: ids.iter().map(|id| world.sessions[id].copy()).collect() };
    // Saving to a file also waits for the disk, so it is the rarer way.
    let to_file = one_in(rng, 10);
    match ids[..] {
        [id] if rng.bool() => {
            match to_file {
                true => world.engine.save_session_to(id, with_kv, &save.path).unwrap(),
                false => std::fs::write(&save.path, world.engine.save_session(id, with_kv).unwrap()).unwrap(),
            }
            world.saves.whole.push(save);
        }
        _ => {
            let submitted = world.engine.submit_save(&ids, with_kv, to_file.then(|| save.path.clone()));
            follow(world, submitted, Transfer { save, is_restore: false, was_cancelled: false });
            // Without this, its pages leave the cache while it copies them.
            if rng.bool() {
                world.engine.await_preparation();
            }
        }
    }
    // Saved KV is read back only once the cache has lost it.
    if one_in(rng, 3) {
        world.journal.note(format!("close {ids:?} and clear the cache"));
        for id in ids {
            if world.sessions.remove(&id).is_some() {
                world.engine.close_session(id).unwrap();
            }
        }
        world.engine.clear_cache().unwrap();
    }
}

pub fn restore(world: &mut World, rng: &mut Rng) {
    let Some(save) = rng.choice(&world.saves.whole).cloned() else { return };
    world.journal.note(format!("restore {:?}", save.path.file_name()));
    let saved =
        if rng.bool() { Saved::File(save.path.clone()) } else { Saved::Bytes(std::fs::read(&save.path).unwrap()) };
    if save.conversations.len() != 1 || rng.bool() {
        let submitted = world.engine.submit_restore(saved);
        return follow(world, submitted, Transfer { save, is_restore: true, was_cancelled: false });
    }
    let id = match saved {
        Saved::File(path) => world.engine.restore_session_from(&path),
        Saved::Bytes(bytes) => world.engine.restore_session(&bytes),
    };
    adopt(world, &[id.unwrap()], save);
}

pub fn cancel(world: &mut World, rng: &mut Rng) {
    let Some((&id, transfer)) = rng.choice(&mut world.saves.open) else { return };
    world.journal.note(format!("cancel the transfer {id:?}"));
    transfer.was_cancelled = true;
    world.engine.cancel(id).unwrap();
}

fn follow(world: &mut World, submitted: engine::Result<RequestId>, transfer: Transfer) {
    world.journal.note(format!("  as {submitted:?}"));
    match submitted {
        Ok(id) => {
            world.saves.unclaimed_sessions += if transfer.is_restore { transfer.save.conversations.len() } else { 0 };
            world.saves.open.insert(id, transfer);
        }
        Err(error) => assert!(error.kind == ErrorKind::QueueFull && world.is_queue_full(), "{error:?}"),
    }
}

fn adopt(world: &mut World, ids: &[SessionId], save: Save) {
    assert_eq!(ids.len(), save.conversations.len());
    for (&id, conversation) in ids.iter().zip(save.conversations) {
        let restored_kv = world.engine.session_status(id).unwrap().restored_kv;
        world.journal.note(format!("  {id:?} is restored: {restored_kv:?}"));
        assert!(!matches!(restored_kv, RestoredKv::OtherModel | RestoredKv::OtherArithmetic), "{restored_kv:?}");
        add(world, id, conversation);
    }
}

/// Returns whether it was that of a save or a restore.
pub fn take_completion(world: &mut World, completion: &Completion) -> bool {
    let Some(Transfer { save, is_restore, was_cancelled }) = world.saves.open.remove(&completion.id) else {
        return false;
    };
    world.saves.completed += 1;
    if completion.finish != Finish::Done {
        assert!(completion.finish == Finish::Cancelled && was_cancelled, "{completion:?}");
    } else if is_restore {
        world.saves.unclaimed_sessions -= save.conversations.len();
        adopt(world, &completion.sessions, save);
    } else {
        if !completion.saved.is_empty() {
            std::fs::write(&save.path, &completion.saved).unwrap();
        }
        world.saves.whole.push(save);
    }
    true
}
