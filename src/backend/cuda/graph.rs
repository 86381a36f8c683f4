//! Graphs of kernels. They are built node by node, as capturing a stream would make some of the host's own CUDA calls
//! fail.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUDA_KERNEL_NODE_PARAMS, CUfunction, CUgraph, CUgraphExec, CUgraphNode, CUstream};

use super::api::{ADD_EDGES, Api, EdgeData, call, created};
use crate::Result;
use crate::backend::gpu::kernels::{Kernel, Launch};

#[derive(Clone, Copy)]
pub struct Function {
    pub handle: CUfunction,
    pub threads: u32,
}

type Functions = HashMap<Kernel, Function>;

/// Lends `call` the arguments in the driver's `extra` form, which unlike a list of pointers states their size.
pub fn with_extra<T>(launch: &Launch, call: impl FnOnce(*mut *mut c_void) -> T) -> T {
    // CU_LAUNCH_PARAM_BUFFER_POINTER, _BUFFER_SIZE and _END.
    let [pointer_key, size_key, end_key] = [1, 2, 0].map(std::ptr::without_provenance_mut::<c_void>);
    let arguments = launch.arguments();
    let mut size = arguments.len();
    call([pointer_key, arguments.as_ptr().cast_mut().cast(), size_key, (&raw mut size).cast(), end_key].as_mut_ptr())
}

fn with_parameters<T>(functions: &Functions, launch: &Launch, call: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> T) -> T {
    let Function { handle, threads } = functions[&launch.kernel];
    let [x, y, z] = launch.grid;
    with_extra(launch, |extra| {
        call(&CUDA_KERNEL_NODE_PARAMS {
            func: handle,
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: threads,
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

/// Its context must be current when it is dropped. The driver lets a launch that is in flight finish first.
pub struct Graph {
    api: &'static Api,
    /// It owns the nodes, through which the executable is changed.
    source: CUgraph,
    executable: CUgraphExec,
    nodes: Vec<CUgraphNode>,
}

impl Graph {
    pub fn build(api: &'static Api, functions: &Functions, launches: &[Launch]) -> Result<Self> {
        let mut graph = Self { api, source: null_mut(), executable: null_mut(), nodes: Vec::new() };
        // SAFETY: the pointers are to locals, and the driver copies each node's parameters before it returns.
        unsafe {
            graph.source = created(|source| call!(api.cuGraphCreate(source, 0)))?;
            for launch in launches {
                let earlier = graph.nodes.last();
                let add_edges = api.add_edges.filter(|_| launch.starts_early);
                let awaited = earlier.filter(|_| add_edges.is_none());
                let count = awaited.iter().len();
                let awaited = awaited.map_or(std::ptr::null(), std::ptr::from_ref);
                let node = with_parameters(functions, launch, |parameters| {
                    created(|node| call!(api.cuGraphAddKernelNode_v2(node, graph.source, awaited, count, parameters)))
                })?;
                if let Some((earlier, add_edges)) = earlier.zip(add_edges) {
                    api.check(ADD_EDGES, add_edges(graph.source, earlier, &node, &EdgeData::PROGRAMMATIC, 1))?;
                }
                graph.nodes.push(node);
            }
            graph.executable = created(|made| call!(api.cuGraphInstantiateWithFlags(made, graph.source, 0)))?;
        }
        Ok(graph)
    }

    /// Launches that are already enqueued keep their old parameters.
    pub fn update(&self, functions: &Functions, old: &[Launch], new: &[Launch]) -> Result<()> {
        let api = self.api;
        for (&node, (_, new)) in self.nodes.iter().zip(old.iter().zip(new)).filter(|(_, (old, new))| old != new) {
            // SAFETY: the node is of the executable's source, and the driver copies the parameters before it returns.
            with_parameters(functions, new, |parameters| unsafe {
                call!(api.cuGraphExecKernelNodeSetParams_v2(self.executable, node, parameters))
            })?;
        }
        Ok(())
    }

    pub fn launch(&self, stream: CUstream) -> Result<()> {
        let api = self.api;
        // SAFETY: the executable is alive, and its kernels touch only device memory.
        unsafe { call!(api.cuGraphLaunch(self.executable, stream)) }
    }

    /// Leaves its handles to the driver.
    pub fn abandon(mut self) {
        self.source = null_mut();
        self.executable = null_mut();
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: each handle that is not null was created here, and this was its one owner.
        unsafe {
            if !self.executable.is_null() {
                (self.api.cuGraphExecDestroy)(self.executable);
            }
            if !self.source.is_null() {
                (self.api.cuGraphDestroy)(self.source);
            }
        }
    }
}
