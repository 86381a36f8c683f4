//! Replays a recurring group of kernels as one graph.
//!
//! A graph serves every group of the same kernels at the same place in a pass, whatever their grids and arguments.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::Device;
use crate::Result;
use crate::backend::gpu::driver::{Driver, GraphId, Lane};
use crate::backend::gpu::kernels::{Kernel, Launch};

/// In all graphs. The driver's memory for them grows with their kernels.
const KEPT_KERNELS: usize = 4096;
const KEPT_CANDIDATES: usize = 512;

struct Graph {
    id: GraphId,
    /// The index of its first command.
    place: usize,
    last_use: u64,
    launches: Vec<Launch>,
}

#[derive(Default)]
pub(super) struct Graphs {
    kept: Vec<Graph>,
    uses: u64,
    /// Hashes of the latest groups that had no graph. A group gets one when it comes a second time.
    candidates: VecDeque<u64>,
}

/// What a graph cannot change.
fn kinds(launches: &[Launch]) -> impl Iterator<Item = (Kernel, bool)> {
    launches.iter().map(|launch| (launch.kernel, launch.starts_early))
}

impl Graphs {
    /// The index of the graph for these kernels, if there is one or it is time to build one.
    fn find(&mut self, driver: &mut dyn Driver, place: usize, launches: &[Launch]) -> Result<Option<usize>> {
        self.uses += 1;
        let matches = |graph: &Graph| graph.place == place && kinds(&graph.launches).eq(kinds(launches));
        if let Some(index) = self.kept.iter().position(matches) {
            self.kept[index].last_use = self.uses;
            return Ok(Some(index));
        }
        if !self.has_come_before(place, launches) {
            return Ok(None);
        }
        self.make_room(driver, launches.len());
        let Some(id) = driver.build_graph(launches)? else { return Ok(None) };
        self.kept.push(Graph { id, place, last_use: self.uses, launches: launches.to_vec() });
        Ok(Some(self.kept.len() - 1))
    }

    /// Remembers the group if it has not, and forgets it if it has.
    fn has_come_before(&mut self, place: usize, launches: &[Launch]) -> bool {
        let mut hasher = DefaultHasher::new();
        place.hash(&mut hasher);
        for kind in kinds(launches) {
            kind.hash(&mut hasher);
        }
        let hash = hasher.finish();
        if let Some(index) = self.candidates.iter().position(|&candidate| candidate == hash) {
            self.candidates.remove(index);
            return true;
        }
        self.candidates.truncate(KEPT_CANDIDATES - 1);
        self.candidates.push_front(hash);
        false
    }

    /// Releases the graphs that have gone unused for longest.
    fn make_room(&mut self, driver: &mut dyn Driver, new_kernels: usize) {
        let mut kernels = new_kernels + self.kept.iter().map(|graph| graph.launches.len()).sum::<usize>();
        while kernels > KEPT_KERNELS
            && let Some(index) = (0..self.kept.len()).min_by_key(|&index| self.kept[index].last_use)
        {
            let oldest = self.kept.swap_remove(index);
            kernels -= oldest.launches.len();
            driver.release_graph(oldest.id);
        }
    }
}

impl Device {
    pub fn release_graphs(&mut self) {
        for graph in self.graphs.kept.drain(..) {
            self.driver.release_graph(graph.id);
        }
    }

    /// Enqueues kernels that may come again, as a graph if it can. `place` is the index of the first among its pass's
    /// commands.
    pub fn launch_recurring(&mut self, place: usize, launches: &[Launch]) -> Result<()> {
        if let Some(index) = self.graphs.find(&mut *self.driver, place, launches)? {
            let mut graph = self.graphs.kept.swap_remove(index);
            let replayed = self.enqueue(Lane::Compute, |driver| driver.replay(graph.id, &graph.launches, launches));
            if let Ok(true) = replayed {
                graph.launches.copy_from_slice(launches);
                self.graphs.kept.push(graph);
                return Ok(());
            }
            self.driver.release_graph(graph.id);
            replayed?;
        }
        launches.iter().try_for_each(|launch| self.launch(launch))
    }
}
