//! What the host polls: streamed text, and requests that have ended.

use std::collections::VecDeque;

use crate::engine::ended::EndedRequest;
use crate::engine::reply::Reply;
use crate::engine::request::{Piece, StreamedCall};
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

#[derive(Default)]
pub struct Events {
    pieces: VecDeque<PieceHeader>,
    /// The text of all pieces, so that none is allocated.
    piece_bytes: VecDeque<u8>,
    /// Boxed, so that growing a long queue copies little.
    pub ended: VecDeque<Box<EndedRequest>>,
}

impl Events {
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty() && self.ended.is_empty()
    }

    /// The memory that unpolled text takes.
    pub fn text_bytes(&self) -> usize {
        self.piece_bytes.len() + self.pieces.len() * size_of::<PieceHeader>()
    }

    /// Queues what the reply has gained since the last time, as far as its request streams it.
    pub fn push_news(&mut self, sequence: SequenceId, reply: &mut Reply) {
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
