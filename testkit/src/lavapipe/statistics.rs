//! What a driver's compiler has made of a pipeline, by `VK_KHR_pipeline_executable_properties`.

use std::collections::BTreeMap;

use ash::{khr, vk};

#[derive(Debug)]
pub struct Compiled {
    /// By the driver's own names for them.
    pub statistics: BTreeMap<String, u64>,
    pub assembly: String,
}

/// # Safety
/// The device must have the extension, and the pipeline must have been built to keep its statistics and assembly.
pub unsafe fn inspect(
    functions: &khr::pipeline_executable_properties::DeviceFn,
    device: vk::Device,
    pipeline: vk::Pipeline,
) -> Compiled {
    const MOST_ITEMS: usize = 64;
    const MOST_TEXT_BYTES: usize = 8 << 20;
    let executable = vk::PipelineExecutableInfoKHR::default().pipeline(pipeline);
    let mut statistics = [vk::PipelineExecutableStatisticKHR::default(); MOST_ITEMS];
    let mut count = MOST_ITEMS as u32;
    // SAFETY: the caller's promise, and the array has room for `count` items.
    unsafe {
        (functions.get_pipeline_executable_statistics_khr)(device, &executable, &mut count, statistics.as_mut_ptr())
    }
    .result()
    .unwrap();
    let counts = statistics[..count as usize]
        .iter()
        .filter(|item| item.format == vk::PipelineExecutableStatisticFormatKHR::UINT64);
    // SAFETY: the format says which field holds the value.
    let statistics = counts
        .map(|item| (item.name_as_c_str().unwrap().to_string_lossy().into_owned(), unsafe { item.value.u64 }))
        .collect();

    let mut texts = [(); 4].map(|()| vec![0u8; MOST_TEXT_BYTES]);
    let mut forms = texts.each_mut().map(|text| vk::PipelineExecutableInternalRepresentationKHR::default().data(text));
    let mut count = forms.len() as u32;
    // SAFETY: as above, and each item's text has the size that it states.
    unsafe {
        (functions.get_pipeline_executable_internal_representations_khr)(
            device,
            &executable,
            &mut count,
            forms.as_mut_ptr(),
        )
    }
    .result()
    .unwrap();
    let index =
        forms.iter().position(|form| form.name_as_c_str() == Ok(c"Assembly")).expect("the driver gives assembly");
    let assembly = std::ffi::CStr::from_bytes_until_nul(&texts[index]).unwrap().to_string_lossy().into_owned();
    Compiled { statistics, assembly }
}
