//! A model's settings, as the engine takes them and as `models.toml` spells them.

use sconce_protocol::{Device, Kernels, LoadOptions, Sampling};
use sconce_ui::toml_file::Table;
use sconce_ui::{MOST_THREADS, MOST_TOKENS, Settings};
use serde::de::DeserializeOwned;

use crate::{memory, paths};

/// The most that the engine gives a model unasked.
pub const USUAL_CONTEXT: usize = 8192;

pub fn load_options(settings: &Settings, kernels: Kernels) -> LoadOptions {
    let mut options = LoadOptions::default();
    options.device = settings.device.unwrap_or_default();
    if options.device == Device::Auto && std::env::var_os("SCONCE_NO_GPU").is_some_and(|value| !value.is_empty()) {
        options.device = Device::Cpu;
    }
    options.kernels = kernels;
    options.threads = settings.threads;
    options.context = settings.context;
    options.memory_free = memory::free();
    options.kernel_cache = Some(paths::kernels_dir());
    options
}

pub fn read(table: &mut Table) -> Settings {
    let mut sampling = Sampling::default();
    sampling.temperature = sampler(table, "temperature", |sampling| &mut sampling.temperature);
    sampling.top_k = either_spelling(table, "top_k", Ok);
    sampling.top_p = sampler(table, "top_p", |sampling| &mut sampling.top_p);
    sampling.min_p = sampler(table, "min_p", |sampling| &mut sampling.min_p);
    sampling.repeat_penalty = sampler(table, "repeat_penalty", |sampling| &mut sampling.repeat_penalty);
    sampling.xtc_probability = sampler(table, "xtc_probability", |sampling| &mut sampling.xtc_probability);
    sampling.xtc_threshold = sampler(table, "xtc_threshold", |sampling| &mut sampling.xtc_threshold);
    sampling.seed = table.get("seed");
    Settings {
        system: table.get("system"),
        sampling,
        max_tokens: either_spelling(table, "max_tokens", |value| count(value, MOST_TOKENS)),
        think: table.checked("think", switch),
        think_budget: either_spelling(table, "think_budget", Ok),
        speculate: table.checked("speculate", switch),
        context: table.checked("context", |value| count(value, MOST_TOKENS)),
        device: table.get("device"),
        threads: table.checked("threads", |value| count(value, MOST_THREADS)),
    }
}

/// Makes `table` say exactly these settings, and leaves its other keys alone.
pub fn write(table: &mut dyn toml_edit::TableLike, settings: &Settings) -> Result<(), String> {
    let sampling = &settings.sampling;
    fn literal(value: Option<impl std::fmt::Debug>) -> Option<String> {
        value.map(|value| format!("{value:?}"))
    }
    let quoted = |text: Option<String>| text.map(|text| toml_edit::Value::from(text).to_string());
    let values = [
        ("system", quoted(settings.system.clone())),
        ("temperature", literal(sampling.temperature)),
        ("top_k", literal(sampling.top_k)),
        ("top_p", literal(sampling.top_p)),
        ("min_p", literal(sampling.min_p)),
        ("repeat_penalty", literal(sampling.repeat_penalty)),
        ("xtc_probability", literal(sampling.xtc_probability)),
        ("xtc_threshold", literal(sampling.xtc_threshold)),
        ("seed", literal(sampling.seed)),
        ("max_tokens", literal(settings.max_tokens)),
        ("think", literal(settings.think)),
        ("think_budget", literal(settings.think_budget)),
        ("speculate", literal(settings.speculate)),
        ("context", literal(settings.context)),
        ("device", quoted(settings.device.map(|device| device.to_string()))),
        ("threads", literal(settings.threads)),
    ];
    for (key, value) in values {
        let as_flag = key.replace('_', "-");
        let key = if table.contains_key(&as_flag) { &as_flag } else { key };
        match value {
            Some(text) => {
                let value = text.parse().map_err(|_| format!("{key} is too large for TOML"))?;
                crate::config::set(table, key, value);
            }
            None => drop(table.remove(key)),
        }
    }
    Ok(())
}

pub fn count(value: usize, most: usize) -> Result<usize, String> {
    if (1..=most).contains(&value) { Ok(value) } else { Err(format!("it must be from 1 to {most}, not {value}")) }
}

fn switch(value: toml::Value) -> Result<bool, String> {
    match (value.as_bool(), value.as_str()) {
        (Some(true), _) | (_, Some("on")) => Ok(true),
        (Some(false), _) | (_, Some("off")) => Ok(false),
        _ => Err("it must be true or false".into()),
    }
}

fn sampler(table: &mut Table, key: &str, field: fn(&mut Sampling) -> &mut Option<f32>) -> Option<f32> {
    either_spelling(table, key, |value| {
        let mut alone = Sampling::default();
        *field(&mut alone) = Some(value);
        alone.check().map(|()| value)
    })
}

/// A key may also be spelled like its flag, as `top-k`.
fn either_spelling<T: DeserializeOwned>(
    table: &mut Table,
    key: &str,
    check: impl Fn(T) -> Result<T, String>,
) -> Option<T> {
    let value = table.checked(key, &check);
    if key.contains('_') { value.or(table.checked(&key.replace('_', "-"), &check)) } else { value }
}
