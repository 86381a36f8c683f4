//! The `dialogue` workload: what a session's turn costs before its first pass, early and late in a long life.

use std::time::{Duration, Instant};

use anyhow::Result;
use engine::{Request, Role, SessionId};

use super::{Measurement, Round, Timer};

const TURNS: [usize; 2] = [100, 50_000];
const TRIES: usize = 20;
/// A hundred turns of this overflow a context of 8,192 tokens.
const LINE: &str = "The ferry is late again, the river is high, and nobody has seen the miller since the bells rang. ";
const LINES_PER_MESSAGE: usize = 3;

impl Timer<'_> {
    pub(super) fn measure_dialogue(&self) -> Result<Measurement> {
        let start = Instant::now();
        let session = self.engine.create_session();
        let mut figures = Vec::new();
        for turns in TURNS {
            while self.engine.session_status(session)?.messages < 2 * turns {
                self.add_exchange(session)?;
            }
            figures.push(format!("{:.2?} after {turns} turns", self.median_preparation(session)?));
        }
        self.engine.close_session(session)?;
        let round = Round { time: start.elapsed(), steps: Vec::new(), spans: Vec::new() };
        let figures = format!("a turn's prompt takes {}", figures.join(", and "));
        Ok(Measurement { figures, round })
    }

    fn add_exchange(&self, session: SessionId) -> Result<()> {
        for role in [Role::User, Role::Assistant] {
            self.engine.add_message(session, role, &LINE.repeat(LINES_PER_MESSAGE))?;
        }
        Ok(())
    }

    /// The history grows between the tries, as the search for the turns to drop takes longer at some lengths.
    fn median_preparation(&self, session: SessionId) -> Result<Duration> {
        let mut times = Vec::new();
        for _ in 0..TRIES {
            self.add_exchange(session)?;
            let start = Instant::now();
            self.engine.prompt_tokens(Request {
                session: Some(session),
                drop_old_turns: true,
                ..Request::default()
            })?;
            times.push(start.elapsed());
        }
        times.sort_unstable();
        Ok(times[TRIES / 2])
    }
}
