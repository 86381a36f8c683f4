//! The latest items of output, by their ids.
//!
//! Unless `store` is false, clients may send `{"type": "item_reference", "id": ...}` in place of an item that they got
//! earlier. Vercel's AI SDK does so by default, so the second turn of its chats would fail without this.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

const MAX_BYTES: usize = 32 << 20;
/// For an item's two copies of its id, and its places in the tables.
const ENTRY_BYTES: usize = 256;

#[derive(Default)]
pub struct RecentItems(Mutex<Items>);

#[derive(Default)]
struct Items {
    json_by_id: HashMap<String, Arc<str>>,
    oldest_first: VecDeque<String>,
    bytes: usize,
}

impl RecentItems {
    fn items(&self) -> MutexGuard<'_, Items> {
        self.0.lock().expect("no thread has panicked")
    }

    pub fn get(&self, id: &str) -> Option<Arc<str>> {
        self.items().json_by_id.get(id).cloned()
    }

    /// `id` is new.
    pub fn add(&self, id: &str, json: String) {
        let mut items = self.items();
        items.bytes += ENTRY_BYTES + json.len();
        items.json_by_id.insert(id.to_owned(), json.into());
        items.oldest_first.push_back(id.to_owned());
        while items.bytes > MAX_BYTES {
            let oldest = items.oldest_first.pop_front().expect("the bytes are those of items");
            let json = items.json_by_id.remove(&oldest).expect("both tables hold every item");
            items.bytes -= ENTRY_BYTES + json.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_items_make_room() {
        let recent = RecentItems::default();
        for id in ["a", "b", "c"] {
            recent.add(id, id.repeat(MAX_BYTES / 3));
        }
        assert_eq!(["a", "b", "c"].map(|id| recent.get(id).is_some()), [false, true, true]);
    }
}
