//! Splits a stream into lines of bounded length.

use std::io::{self, BufRead, BufReader, Read};

pub const MAX_LINE_BYTES: usize = 16 << 20;

pub struct Lines<R>(BufReader<R>);

impl<R: Read> Lines<R> {
    pub fn new(input: R) -> Self {
        Self(BufReader::with_capacity(1 << 20, input))
    }

    /// Whether the next line has already arrived whole.
    pub fn has_buffered_line(&self) -> bool {
        self.0.buffer().contains(&b'\n')
    }

    /// The next line, without a BOM or its line ending. Of one that is too long, only the start is kept, which is
    /// itself longer than [`MAX_LINE_BYTES`].
    pub fn next_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        const BOM: &[u8] = "\u{feff}".as_bytes();
        let most = MAX_LINE_BYTES + BOM.len() + "\r\n".len();
        let mut line = Vec::new();
        if self.0.by_ref().take(most as u64).read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        if line.pop_if(|last| *last == b'\n').is_none() && line.len() == most {
            self.0.skip_until(b'\n')?;
        }
        line.pop_if(|last| *last == b'\r');
        if line.starts_with(BOM) {
            line.drain(..BOM.len());
        }
        Ok(Some(line))
    }
}
