//! The compiled shaders, and the one set of descriptors that they all use: their arguments, and the tables.

use std::collections::HashMap;
use std::sync::Arc;

use ash::vk;

use super::loader::failed;
use super::logical::Logical;
use super::shaders::{Shader, name_of};
use crate::Result;
use crate::backend::gpu::kernels::{Kernel, MOST_ARGUMENT_BYTES};
use crate::system::on_large_stack;

/// By binding.
const DESCRIPTOR_TYPES: [vk::DescriptorType; 2] =
    [vk::DescriptorType::UNIFORM_BUFFER_DYNAMIC, vk::DescriptorType::STORAGE_BUFFER];

/// What a dispatch binds.
#[derive(Clone, Copy)]
pub struct Bindings {
    pub layout: vk::PipelineLayout,
    pub set: vk::DescriptorSet,
    /// The buffer at whose offsets the set finds a shader's arguments.
    pub arguments: vk::Buffer,
}

/// Nothing may be running when it is dropped.
pub struct Pipelines {
    logical: Arc<Logical>,
    set_layout: vk::DescriptorSetLayout,
    layout: vk::PipelineLayout,
    pool: vk::DescriptorPool,
    built: Vec<vk::Pipeline>,
    by_kernel: HashMap<Kernel, vk::Pipeline>,
}

impl Pipelines {
    pub fn new(logical: Arc<Logical>) -> Result<Self> {
        let mut pipelines = Self {
            logical: logical.clone(),
            set_layout: vk::DescriptorSetLayout::null(),
            layout: vk::PipelineLayout::null(),
            pool: vk::DescriptorPool::null(),
            built: Vec::new(),
            by_kernel: HashMap::new(),
        };
        let bindings = [0, 1].map(|binding| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(binding)
                .descriptor_type(DESCRIPTOR_TYPES[binding as usize])
                .descriptor_count(1)
                .stage_flags(vk::ShaderStageFlags::COMPUTE)
        });
        let sizes = DESCRIPTOR_TYPES.map(|kind| vk::DescriptorPoolSize::default().ty(kind).descriptor_count(1));
        let api = &logical.api;
        // SAFETY: each description refers only to locals and to handles that are alive.
        unsafe {
            let description = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            pipelines.set_layout =
                api.create_descriptor_set_layout(&description, None).map_err(failed("vkCreateDescriptorSetLayout"))?;
            let set_layouts = [pipelines.set_layout];
            let description = vk::PipelineLayoutCreateInfo::default().set_layouts(&set_layouts);
            pipelines.layout =
                api.create_pipeline_layout(&description, None).map_err(failed("vkCreatePipelineLayout"))?;
            let description = vk::DescriptorPoolCreateInfo::default().max_sets(1).pool_sizes(&sizes);
            pipelines.pool =
                api.create_descriptor_pool(&description, None).map_err(failed("vkCreateDescriptorPool"))?;
        }
        Ok(pipelines)
    }

    /// It can be called once. The buffers must outlive every dispatch.
    pub fn bind(&self, arguments: vk::Buffer, tables: vk::Buffer) -> Result<Bindings> {
        let set_layouts = [self.set_layout];
        let description = vk::DescriptorSetAllocateInfo::default().descriptor_pool(self.pool).set_layouts(&set_layouts);
        // SAFETY: the pool has room for this one set.
        let set = unsafe { self.logical.api.allocate_descriptor_sets(&description) }
            .map_err(failed("vkAllocateDescriptorSets"))?[0];
        let buffers = [
            [vk::DescriptorBufferInfo::default().buffer(arguments).range(MOST_ARGUMENT_BYTES as u64)],
            [vk::DescriptorBufferInfo::default().buffer(tables).range(vk::WHOLE_SIZE)],
        ];
        let writes = [0, 1].map(|binding| {
            let write = vk::WriteDescriptorSet::default().dst_set(set).dst_binding(binding as u32);
            write.descriptor_type(DESCRIPTOR_TYPES[binding]).buffer_info(&buffers[binding])
        });
        // SAFETY: the set is not in use yet, and the buffers were made for these uses.
        unsafe { self.logical.api.update_descriptor_sets(&writes, &[]) };
        Ok(Bindings { layout: self.layout, set, arguments })
    }

    /// Builds it if that has not been done.
    pub fn of_kernel(&mut self, kernel: Kernel) -> Result<vk::Pipeline> {
        if let Some(&pipeline) = self.by_kernel.get(&kernel) {
            return Ok(pipeline);
        }
        let built = self.build(&Shader::of(kernel, &self.logical.adapter));
        let pipeline = built.map_err(|error| error.within(format_args!("compiling the shader {}", name_of(kernel))))?;
        self.by_kernel.insert(kernel, pipeline);
        Ok(pipeline)
    }

    pub fn build(&mut self, shader: &Shader) -> Result<vk::Pipeline> {
        // Drivers' compilers recurse deeply.
        on_large_stack(|| self.compile(shader))
    }

    fn compile(&mut self, shader: &Shader) -> Result<vk::Pipeline> {
        let Logical { api, adapter, .. } = &*self.logical;
        let words = shader.words(adapter.abilities);
        // SAFETY: the words are valid SPIR-V that uses only what the device was created with.
        let module = unsafe { api.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&words), None) };
        let module = module.map_err(failed("vkCreateShaderModule"))?;

        let entry = |id| vk::SpecializationMapEntry::default().constant_id(id).offset(4 * id).size(4);
        let entries: Vec<_> = (0..shader.constants.len() as u32).map(entry).collect();
        let constants =
            vk::SpecializationInfo::default().map_entries(&entries).data(bytemuck::cast_slice(&shader.constants));
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main")
            .specialization_info(&constants);
        if shader.needs_full_subgroups {
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS);
        }
        let mut required = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
        if let Some(size) = shader.subgroup_size {
            required.required_subgroup_size = size;
            stage = stage.push_next(&mut required);
        }
        let description = vk::ComputePipelineCreateInfo::default().stage(stage).layout(self.layout);
        // SAFETY: the description refers only to locals and live handles, and a pipeline does not need its module.
        let created = unsafe {
            let created = api.create_compute_pipelines(vk::PipelineCache::null(), &[description], None);
            api.destroy_shader_module(module, None);
            created
        };
        let pipeline = created.map_err(|(_, status)| failed("vkCreateComputePipelines")(status))?[0];
        self.built.push(pipeline);
        Ok(pipeline)
    }
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        let api = &self.logical.api;
        // SAFETY: each handle is null, or was created here and is not in use.
        unsafe {
            for &pipeline in &self.built {
                api.destroy_pipeline(pipeline, None);
            }
            api.destroy_descriptor_pool(self.pool, None);
            api.destroy_pipeline_layout(self.layout, None);
            api.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}
