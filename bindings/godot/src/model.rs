//! The model resource, and the loader that makes each `.gguf` file of a project one.

use std::cell::RefCell;
use std::io;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use engine::Source;
use godot::classes::file_access::ModeFlags;
use godot::classes::{Engine as Godot, FileAccess, IResourceFormatLoader, ResourceLoader};
use godot::prelude::*;

/// Names a model for a [LanguageEngine]. Each [code].gguf[/code] file in the project loads as one, and is exported
/// with the game. The resource holds no weights.
#[derive(GodotClass)]
#[class(tool, init, base = Resource)]
pub struct LanguageModel {
    /// A GGUF file, or a model's folder. A folder and a split file cannot be read from inside a pack.
    #[export]
    pub path: GString,
    base: Base<Resource>,
}

#[godot_api]
impl LanguageModel {
    /// For a model outside the project, such as one that the game has downloaded to [code]user://[/code].
    #[func]
    fn from_path(path: GString) -> Gd<Self> {
        Gd::from_init_fn(|base| Self { path, base })
    }
}

/// The files in packs that an engine reads. They must stay open until it has been dropped.
#[derive(Default)]
pub struct PackedFiles(Vec<Gd<FileAccess>>);

impl PackedFiles {
    /// The library reads a real file itself, and one in a pack through Godot.
    pub fn open(&mut self, path: &GString) -> Result<Source> {
        let real_path = globalize(path);
        let is_packed = path.begins_with("res://") && !(real_path.is_absolute() && real_path.exists());
        if !is_packed {
            return Ok(real_path.into());
        }
        let file = FileAccess::open(path, ModeFlags::READ).ok_or_else(|| {
            anyhow!("{path} cannot be opened ({:?}); in a pack, a model is one GGUF file", FileAccess::get_open_error())
        })?;
        let id = file.instance_id();
        let source = Source::reader(file.get_length(), move |offset, buffer| read_at(id, offset, buffer));
        self.0.push(file);
        Ok(source)
    }
}

fn globalize(path: &GString) -> PathBuf {
    let mut settings = Godot::singleton().get_singleton("ProjectSettings").expect("Godot always has its settings");
    settings.call("globalize_path", &[path.to_variant()]).to_string().into()
}

fn read_at(file: InstanceId, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let mut file = Gd::<FileAccess>::try_from_instance_id(file).map_err(|_| io::Error::other("the file is closed"))?;
    file.seek(offset);
    let bytes = file.get_buffer(buffer.len() as i64);
    buffer[..bytes.len()].copy_from_slice(bytes.as_slice());
    Ok(bytes.len())
}

/// Loads each [code].gguf[/code] file as a [LanguageModel].
#[derive(GodotClass)]
#[class(tool, init, base = ResourceFormatLoader)]
struct LanguageModelLoader;

#[godot_api]
impl IResourceFormatLoader for LanguageModelLoader {
    fn get_recognized_extensions(&self) -> PackedStringArray {
        [GString::from("gguf")].into()
    }

    fn handles_type(&self, class: StringName) -> bool {
        class == "LanguageModel" || class == "Resource"
    }

    fn get_resource_type(&self, path: GString) -> GString {
        if path.get_extension().to_lower() == "gguf" { "LanguageModel".into() } else { GString::new() }
    }

    fn load(&self, path: GString, _original_path: GString, _use_sub_threads: bool, _cache_mode: i32) -> Variant {
        if !FileAccess::file_exists(&path) {
            return godot::global::Error::ERR_FILE_NOT_FOUND.to_variant();
        }
        LanguageModel::from_path(path).to_variant()
    }
}

thread_local! {
    static LOADER: RefCell<Option<Gd<LanguageModelLoader>>> = const { RefCell::new(None) };
}

pub fn add_loader() {
    let loader = LanguageModelLoader::new_gd();
    ResourceLoader::singleton().add_resource_format_loader(&loader);
    LOADER.set(Some(loader));
}

pub fn remove_loader() {
    if let Some(loader) = LOADER.take() {
        ResourceLoader::singleton().remove_resource_format_loader(&loader);
    }
}
