//! The GPU's scratch, for every family and task.

use engine::Device;
use engine::backend::cuda;
use testkit::gpu_engines::FAMILIES;
use testkit::scratch_checks;
use testkit::stand_in::StandIn;

#[test]
fn extreme_passes_fit_their_scratch() {
    let _stand_in = StandIn::take();
    let mut cuda = cuda::open_first().unwrap();
    for family in FAMILIES {
        scratch_checks::extreme_passes_fit(&mut cuda, family, 17);
    }
}

#[test]
fn every_task_runs_on_a_fresh_engine() {
    let _stand_in = StandIn::take();
    for family in FAMILIES {
        scratch_checks::every_task_runs_on_a_fresh_engine(Device::Cuda, family);
    }
}
