//! A queue of streamed text and of requests that have ended, which can be read apart or in the order that they came.

use std::collections::VecDeque;

use crate::engine::completion::{Event, Piece, StreamedCall};
use crate::engine::ended::EndedRequest;
use crate::engine::reply::ReplyState;
use crate::sched::SequenceId;

/// The memory that each of the queues of text keeps once it has been emptied.
const KEPT_BYTES: usize = 1 << 20;

struct PieceHeader {
    sequence: SequenceId,
    bytes: usize,
    kind: PieceKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PieceKind {
    Reasoning,
    Answer,
    /// The call's id and its tool's name come before the text.
    Arguments {
        index: usize,
        id_bytes: usize,
        name_bytes: usize,
    },
}

struct QueuedEnd {
    /// The pieces that the queue had been given by then, all of the request's own among them.
    pieces_before: u64,
    /// Boxed, so that growing a long queue copies little.
    request: Box<EndedRequest>,
}

/// An [`Event`] that is yet to be put together, which is done outside the mailbox's lock.
pub enum QueuedEvent {
    Piece(Piece),
    Ended(Box<EndedRequest>),
}

impl QueuedEvent {
    pub fn into_event(self) -> Event {
        match self {
            Self::Piece(piece) => Event::Piece(piece),
            Self::Ended(request) => Event::Completed(Box::new(request.into_completion())),
        }
    }
}

#[derive(Default)]
pub struct EventQueue {
    pieces: VecDeque<PieceHeader>,
    /// The text of all pieces, so that none is allocated.
    piece_bytes: VecDeque<u8>,
    pieces_taken: u64,
    ends: VecDeque<QueuedEnd>,
}

impl EventQueue {
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty() && self.ends.is_empty()
    }

    #[cfg(feature = "internals")]
    pub fn ended(&self) -> impl Iterator<Item = &EndedRequest> {
        self.ends.iter().map(|end| &*end.request)
    }

    pub fn push_ended(&mut self, request: Box<EndedRequest>) {
        let pieces_before = self.pieces_taken + self.pieces.len() as u64;
        self.ends.push_back(QueuedEnd { pieces_before, request });
    }

    pub fn pop_ended(&mut self) -> Option<Box<EndedRequest>> {
        self.ends.pop_front().map(|end| end.request)
    }

    /// The oldest of either kind. So a request ends after its text, and others' later text does not hold it up.
    pub fn pop(&mut self) -> Option<QueuedEvent> {
        if self.ends.front().is_some_and(|end| end.pieces_before <= self.pieces_taken) {
            self.pop_ended().map(QueuedEvent::Ended)
        } else {
            self.pop_piece().map(QueuedEvent::Piece)
        }
    }

    /// The memory that unpolled text takes.
    pub fn text_bytes(&self) -> usize {
        self.piece_bytes.len() + self.pieces.len() * size_of::<PieceHeader>()
    }

    /// Queues what the reply has gained since the last time, as far as its request streams it.
    pub fn push_news(&mut self, sequence: SequenceId, reply: &mut ReplyState) {
        let new = reply.take_new_text();
        for (text, kind) in [(new.reasoning, PieceKind::Reasoning), (new.answer, PieceKind::Answer)] {
            if !text.is_empty() {
                self.pieces.push_back(PieceHeader { sequence, bytes: text.len(), kind });
                self.piece_bytes.extend(text.as_bytes());
            }
        }
        for call in reply.take_new_arguments() {
            let kind = PieceKind::Arguments { index: call.index, id_bytes: call.id.len(), name_bytes: call.name.len() };
            self.pieces.push_back(PieceHeader { sequence, bytes: call.json.len(), kind });
            for text in [call.id, call.name, call.json] {
                self.piece_bytes.extend(text.as_bytes());
            }
        }
    }

    fn take_text(&mut self, bytes: usize) -> String {
        String::from_utf8(self.piece_bytes.drain(..bytes).collect()).expect("pieces are whole UTF-8")
    }

    pub fn pop_piece(&mut self) -> Option<Piece> {
        let PieceHeader { sequence, bytes, kind } = self.pieces.pop_front()?;
        self.pieces_taken += 1;
        let call = match kind {
            PieceKind::Arguments { index, id_bytes, name_bytes } => {
                Some(StreamedCall { index, id: self.take_text(id_bytes), name: self.take_text(name_bytes) })
            }
            PieceKind::Reasoning | PieceKind::Answer => None,
        };
        let text = self.take_text(bytes);
        if self.pieces.is_empty() {
            self.pieces.shrink_to(KEPT_BYTES / size_of::<PieceHeader>());
            self.piece_bytes.shrink_to(KEPT_BYTES);
        }
        Some(Piece {
            id: sequence.request,
            index: sequence.index,
            text,
            is_reasoning: kind == PieceKind::Reasoning,
            call,
        })
    }
}
