//! Gives Vulkan's queues the order of a [`Lane`]: commands are gathered in buffers, and submitted when something waits.
//!
//! Each submission raises its lane's timeline semaphore by one. A barrier follows every command that touches memory,
//! since nearly every kernel reads what the one before it wrote.

use std::collections::VecDeque;
use std::sync::Arc;

use ash::vk::{self, AccessFlags2 as Access, PipelineStageFlags2 as Stage};

use super::loader::failed;
use super::logical::Logical;
use crate::backend::gpu::driver::Lane;
use crate::{Error, ErrorKind, Result};

/// The end of one of a lane's submissions.
#[derive(Clone, Copy)]
pub struct Point {
    pub lane: Lane,
    pub value: u64,
}

#[derive(Default)]
struct Timeline {
    semaphore: vk::Semaphore,
    /// The values of the last submission, and of the last that is known to have ended.
    submitted: u64,
    finished: u64,
    /// The next submission: the other lane's value that it waits for, its whole buffers, and the one being recorded.
    awaited: u64,
    closed: Vec<vk::CommandBufferSubmitInfo<'static>>,
    open: Option<vk::CommandBuffer>,
    /// Buffers that can be recorded again once the lane has reached their value.
    retired: VecDeque<(u64, vk::CommandBuffer)>,
}

/// It waits for the device when it is dropped.
pub struct Lanes {
    logical: Arc<Logical>,
    pool: vk::CommandPool,
    /// By [`Lane`].
    timelines: [Timeline; 2],
    /// Once work has been lost, nothing after it can be trusted.
    failure: Option<Error>,
}

// SAFETY: the pointers in a submission's description are null.
unsafe impl Send for Lanes {}

/// Orders all later commands after those so far. The host's reads come after it too if `is_for_host`.
///
/// # Safety
/// The buffer must be recording.
pub unsafe fn barrier(api: &ash::Device, commands: vk::CommandBuffer, is_for_host: bool) {
    let stages = Stage::COMPUTE_SHADER | Stage::ALL_TRANSFER;
    let writes = Access::SHADER_STORAGE_WRITE | Access::TRANSFER_WRITE;
    let reads = Access::SHADER_STORAGE_READ | Access::UNIFORM_READ | Access::TRANSFER_READ;
    let (host_stage, host_reads) =
        if is_for_host { (Stage::HOST, Access::HOST_READ) } else { (Stage::NONE, Access::NONE) };
    let barriers = [vk::MemoryBarrier2::default()
        .src_stage_mask(stages)
        .src_access_mask(writes)
        .dst_stage_mask(stages | host_stage)
        .dst_access_mask(writes | reads | host_reads)];
    // SAFETY: the caller's promise.
    unsafe { api.cmd_pipeline_barrier2(commands, &vk::DependencyInfo::default().memory_barriers(&barriers)) };
}

impl Lanes {
    pub fn new(logical: Arc<Logical>) -> Result<Self> {
        let description = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(logical.adapter.family.index);
        // SAFETY: the device has queues of this family.
        let pool =
            unsafe { logical.api.create_command_pool(&description, None) }.map_err(failed("vkCreateCommandPool"))?;
        let mut lanes = Self { logical, pool, timelines: Default::default(), failure: None };
        for timeline in &mut lanes.timelines {
            let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
            let description = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
            // SAFETY: the chain is of locals.
            let created = unsafe { lanes.logical.api.create_semaphore(&description, None) };
            timeline.semaphore = created.map_err(failed("vkCreateSemaphore"))?;
        }
        Ok(lanes)
    }

    /// Makes any error the lanes' last, as the work that it befell is lost.
    pub fn guard<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        work(self).map_err(|error| self.failure.insert(Error::new(ErrorKind::Device, error.message)).clone())
    }

    /// A buffer that is recording, which must be given to [`Lanes::end`] and in the end to [`Lanes::retire`].
    pub fn begin(&mut self, lane: Lane, usage: vk::CommandBufferUsageFlags) -> Result<vk::CommandBuffer> {
        self.guard(|lanes| {
            let api = &lanes.logical.api;
            let Timeline { retired, finished, .. } = &mut lanes.timelines[lane as usize];
            let commands = match retired.pop_front_if(|(value, _)| value <= finished) {
                Some((_, commands)) => commands,
                None => {
                    let description =
                        vk::CommandBufferAllocateInfo::default().command_pool(lanes.pool).command_buffer_count(1);
                    // SAFETY: the pool is alive.
                    unsafe { api.allocate_command_buffers(&description) }.map_err(failed("vkAllocateCommandBuffers"))?
                        [0]
                }
            };
            // SAFETY: the buffer is new or has been run, and its pool lets it be reset.
            let begun =
                unsafe { api.begin_command_buffer(commands, &vk::CommandBufferBeginInfo::default().flags(usage)) };
            begun.map(|()| commands).map_err(failed("vkBeginCommandBuffer"))
        })
    }

    pub fn end(&mut self, commands: vk::CommandBuffer) -> Result<()> {
        self.guard(|lanes| {
            // SAFETY: the buffer is recording.
            unsafe { lanes.logical.api.end_command_buffer(commands) }.map_err(failed("vkEndCommandBuffer"))
        })
    }

    /// Lets the buffer be used again once the lane's work so far has ended.
    pub fn retire(&mut self, lane: Lane, commands: vk::CommandBuffer) {
        let value = self.next_point(lane).value;
        self.timelines[lane as usize].retired.push_back((value, commands));
    }

    /// The buffer that takes the lane's next commands.
    pub fn open(&mut self, lane: Lane) -> Result<vk::CommandBuffer> {
        let commands = match self.timelines[lane as usize].open.filter(|_| self.failure.is_none()) {
            Some(commands) => commands,
            None => self.begin(lane, vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT)?,
        };
        Ok(*self.timelines[lane as usize].open.insert(commands))
    }

    /// Puts a whole buffer after the lane's commands so far.
    pub fn append(&mut self, lane: Lane, commands: vk::CommandBuffer) -> Result<()> {
        self.close(lane)?;
        self.timelines[lane as usize].closed.push(vk::CommandBufferSubmitInfo::default().command_buffer(commands));
        Ok(())
    }

    fn close(&mut self, lane: Lane) -> Result<()> {
        let Some(commands) = self.timelines[lane as usize].open.take() else { return Ok(()) };
        self.end(commands)?;
        self.retire(lane, commands);
        self.append(lane, commands)
    }

    /// The point that follows the lane's commands so far.
    pub fn next_point(&self, lane: Lane) -> Point {
        Point { lane, value: self.timelines[lane as usize].submitted + 1 }
    }

    pub fn is_known_reached(&self, Point { lane, value }: Point) -> bool {
        value <= self.timelines[lane as usize].finished
    }

    /// Submits the lane's commands, if it has any.
    pub fn flush(&mut self, lane: Lane) -> Result<()> {
        let timeline = &self.timelines[lane as usize];
        if timeline.open.is_none() && timeline.closed.is_empty() { Ok(()) } else { self.submit(lane) }
    }

    fn submit(&mut self, lane: Lane) -> Result<()> {
        self.close(lane)?;
        self.guard(|lanes| {
            let at = |timeline: &Timeline, value| {
                [vk::SemaphoreSubmitInfo::default()
                    .semaphore(timeline.semaphore)
                    .value(value)
                    .stage_mask(Stage::ALL_COMMANDS)]
            };
            let own = &lanes.timelines[lane as usize];
            let other = &lanes.timelines[1 - lane as usize];
            let waits = at(other, own.awaited);
            let signals = at(own, own.submitted + 1);
            let submission = vk::SubmitInfo2::default()
                .wait_semaphore_infos(&waits[..usize::from(own.awaited > 0)])
                .command_buffer_infos(&own.closed)
                .signal_semaphore_infos(&signals);
            let Logical { api, queues, .. } = &*lanes.logical;
            // SAFETY: the buffers are whole and none is pending, and what is awaited has been submitted.
            unsafe { api.queue_submit2(queues[lane as usize], &[submission], vk::Fence::null()) }
                .map_err(failed("vkQueueSubmit2"))?;
            let own = &mut lanes.timelines[lane as usize];
            own.submitted += 1;
            own.awaited = 0;
            own.closed.clear();
            Ok(())
        })
    }

    fn submit_up_to(&mut self, Point { lane, value }: Point) -> Result<()> {
        if value > self.timelines[lane as usize].submitted { self.submit(lane) } else { Ok(()) }
    }

    pub fn hold_until(&mut self, lane: Lane, point: Point) -> Result<()> {
        if point.lane == lane {
            return Ok(());
        }
        self.submit_up_to(point)?;
        // A wait holds back a whole submission, so the commands before it go on their own.
        self.flush(lane)?;
        let awaited = &mut self.timelines[lane as usize].awaited;
        *awaited = point.value.max(*awaited);
        Ok(())
    }

    /// Asks up to `polls` times whether the point has been reached, and then sleeps until it has.
    pub fn wait(&mut self, point: Point, polls: usize) -> Result<()> {
        self.submit_up_to(point)?;
        self.guard(|lanes| {
            let api = &lanes.logical.api;
            let semaphores = [lanes.timelines[point.lane as usize].semaphore];
            let values = [point.value];
            let description = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
            for timeout_ns in std::iter::repeat_n(0, polls).chain(std::iter::repeat(u64::MAX)) {
                // SAFETY: the semaphore is alive, and a submission will raise it to the value.
                match unsafe { api.wait_semaphores(&description, timeout_ns) } {
                    Ok(()) => break,
                    Err(vk::Result::TIMEOUT) => {}
                    Err(status) => return Err(failed("vkWaitSemaphores")(status)),
                }
            }
            // The other lane may never be waited for, and its buffers must still come back.
            for timeline in lanes.timelines.iter_mut().filter(|timeline| timeline.finished < timeline.submitted) {
                // SAFETY: the semaphore is alive.
                let value = unsafe { api.get_semaphore_counter_value(timeline.semaphore) };
                timeline.finished = value.map_err(failed("vkGetSemaphoreCounterValue"))?;
                // A wait on a lost device may succeed. Windows then raises every semaphore as far as it goes.
                if timeline.finished > timeline.submitted {
                    return Err(failed("a submission")(vk::Result::ERROR_DEVICE_LOST));
                }
            }
            Ok(())
        })
    }

    /// Returns once nothing that was submitted can touch memory any more. A lost device counts as idle.
    pub fn drain(&self) {
        let api = &self.logical.api;
        // SAFETY: no other thread uses the queues.
        if unsafe { api.device_wait_idle() }.is_ok() {
            return;
        }
        // That needs memory, and can fail while work goes on.
        for timeline in self.timelines.iter().filter(|timeline| timeline.finished < timeline.submitted) {
            let semaphores = [timeline.semaphore];
            let values = [timeline.submitted];
            let description = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
            // SAFETY: the semaphore is alive, and a submission will raise it to the value.
            let _ = unsafe { api.wait_semaphores(&description, u64::MAX) };
        }
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        self.drain();
        // SAFETY: nothing is running, and each handle is null or was created here. The pool frees its buffers.
        unsafe {
            for timeline in &self.timelines {
                self.logical.api.destroy_semaphore(timeline.semaphore, None);
            }
            self.logical.api.destroy_command_pool(self.pool, None);
        }
    }
}
