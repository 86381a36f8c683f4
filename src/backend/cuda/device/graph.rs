//! Replays a recurring run of kernels as one graph.
//!
//! A graph serves every run of the same kernels: nodes whose grid or arguments differ are changed in place. Graphs are
//! built node by node, as capturing a stream would make some of the host's own CUDA calls fail meanwhile.

use std::ptr::null_mut;

use cudarc::driver::sys::{CUDA_KERNEL_NODE_PARAMS, CUfunction, CUgraph, CUgraphExec, CUgraphNode};

use super::{Device, Lane, Launch, created};
use crate::backend::cuda::driver::{Driver, call};
use crate::{ErrorKind, Result};

const KEPT_GRAPHS: usize = 8;

struct Graph {
    /// It owns the nodes, through which the executable is changed.
    source: CUgraph,
    executable: CUgraphExec,
    nodes: Vec<(CUgraphNode, Launch)>,
}

#[derive(Default)]
pub(super) struct Graphs {
    /// The most recently used is last.
    kept: Vec<Graph>,
    /// The kernels of the last run that had no graph. A run gets one when it comes twice.
    candidate: Vec<CUfunction>,
}

fn with_parameters<T>(launch: &Launch, call: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> T) -> T {
    let [x, y, z] = launch.grid;
    launch.with_extra(|extra| {
        call(&CUDA_KERNEL_NODE_PARAMS {
            func: launch.function,
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            kernelParams: null_mut(),
            extra,
            kern: null_mut(),
            ctx: null_mut(),
        })
    })
}

impl Graph {
    fn build<'a>(&mut self, driver: &Driver, launches: impl Iterator<Item = &'a Launch>) -> Result<()> {
        // SAFETY: the pointers are to locals, and the driver copies each node's parameters before it returns.
        unsafe {
            self.source = created(|graph| call!(driver.cuGraphCreate(graph, 0)))?;
            for launch in launches {
                let before = self.nodes.last().map(|(node, _)| node);
                let (count, before) = (before.iter().len(), before.map_or(std::ptr::null(), std::ptr::from_ref));
                let node = with_parameters(launch, |parameters| {
                    created(|node| call!(driver.cuGraphAddKernelNode_v2(node, self.source, before, count, parameters)))
                })?;
                self.nodes.push((node, *launch));
            }
            self.executable = created(|graph| call!(driver.cuGraphInstantiateWithFlags(graph, self.source, 0)))?;
        }
        Ok(())
    }

    /// Launches that are already enqueued keep their old parameters.
    fn update<'a>(&mut self, driver: &Driver, launches: impl Iterator<Item = &'a Launch>) -> Result<()> {
        for ((node, old), new) in self.nodes.iter_mut().zip(launches).filter(|((_, old), new)| old != *new) {
            // SAFETY: the node is of the executable's source, and the driver copies the parameters before it returns.
            with_parameters(new, |parameters| unsafe {
                call!(driver.cuGraphExecKernelNodeSetParams_v2(self.executable, *node, parameters))
            })?;
            *old = *new;
        }
        Ok(())
    }

    /// The driver lets a launch that is in flight finish first.
    fn release(self, driver: &Driver) {
        // SAFETY: each handle that is not null was created here, and this was its one owner.
        unsafe {
            if !self.executable.is_null() {
                (driver.cuGraphExecDestroy)(self.executable);
            }
            if !self.source.is_null() {
                (driver.cuGraphDestroy)(self.source);
            }
        }
    }
}

impl Graphs {
    pub fn release(&mut self, driver: &Driver) {
        self.kept.drain(..).for_each(|graph| graph.release(driver));
    }

    /// The graph for these kernels, if there is one or it is time to build one.
    fn find<'a>(
        &mut self,
        driver: &Driver,
        launches: impl Iterator<Item = &'a Launch> + Clone,
        may_build: bool,
    ) -> Result<Option<&mut Graph>> {
        let functions = || launches.clone().map(|launch| launch.function);
        let matches = |graph: &Graph| graph.nodes.iter().map(|(_, launch)| launch.function).eq(functions());
        if let Some(index) = self.kept.iter().position(matches) {
            self.kept[index..].rotate_left(1);
            return Ok(self.kept.last_mut());
        }
        if !may_build || !functions().eq(self.candidate.iter().copied()) {
            self.candidate.clear();
            self.candidate.extend(functions());
            return Ok(None);
        }
        if self.kept.len() == KEPT_GRAPHS {
            self.kept.remove(0).release(driver);
        }
        let mut graph = Graph { source: null_mut(), executable: null_mut(), nodes: Vec::new() };
        if let Err(error) = graph.build(driver, launches) {
            graph.release(driver);
            // Plain launches need no memory.
            return if error.kind == ErrorKind::OutOfMemory { Ok(None) } else { Err(error) };
        }
        self.kept.push(graph);
        Ok(self.kept.last_mut())
    }
}

impl Device {
    /// Returns whether it enqueued the launches, of which there must be some. Building a graph may take milliseconds.
    pub fn replay<'a>(&mut self, launches: impl Iterator<Item = &'a Launch> + Clone, may_build: bool) -> Result<bool> {
        let Some(graph) = self.graphs.find(self.driver, launches.clone(), may_build)? else { return Ok(false) };
        graph.update(self.driver, launches)?;
        let executable = graph.executable;
        // SAFETY: the executable is alive, and its kernels touch only device memory.
        match self.enqueue(Lane::Compute, |driver, stream| unsafe { call!(driver.cuGraphLaunch(executable, stream)) }) {
            Err(error) if error.kind == ErrorKind::OutOfMemory => Ok(false),
            launched => launched.map(|()| true),
        }
    }
}
