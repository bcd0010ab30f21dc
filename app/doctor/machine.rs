//! The facts about this build and this machine that a bug report needs.

use std::collections::BTreeMap;
use std::env;

use serde::Serialize;
use sysinfo::{CpuRefreshKind, System};

use super::redact::Redactor;
use crate::{cli, memory};

/// The starts of the variables' names whose values change how a model runs. None of them holds a secret or a path.
const SHOWN: [&str; 7] = [
    "SCONCE_NO_GPU",
    "SCONCE_INSTRUCTION_SET",
    "SCONCE_CUDA_WITHOUT",
    "AGX_RELAX_CDM_CTXSTORE_TIMEOUT",
    "SCONCE_SIMULATE",
    "CUDA_VISIBLE_DEVICES",
    "MTL_SHADER_VALIDATION",
];

#[derive(Serialize)]
pub struct Machine {
    pub version: &'static str,
    pub system: String,
    pub cpu: String,
    /// The CPU's instruction set and threads are known once a model has run on it.
    pub instruction_set: Option<String>,
    pub threads: Option<usize>,
    pub memory_bytes: Option<u64>,
    pub memory_free_bytes: Option<u64>,
    pub variables: BTreeMap<String, String>,
}

impl Machine {
    pub fn describe(redactor: &Redactor) -> Self {
        let system = System::new().ok().map(|mut system| {
            system.refresh_memory();
            system.refresh_cpu_list(CpuRefreshKind::nothing());
            system
        });
        let brand = system.as_ref().and_then(|system| system.cpus().first()).map(|cpu| cpu.brand().trim());
        let name = System::long_os_version().unwrap_or_else(|_| env::consts::OS.to_owned());
        // A kernel that the user has built may carry a name.
        let kernel = System::kernel_version().map(|it| format!(", kernel {}", redactor.text(&it))).unwrap_or_default();
        let variables = env::vars_os().filter_map(|(name, value)| {
            let name = name.into_string().ok().filter(|name| SHOWN.iter().any(|start| name.starts_with(start)))?;
            Some((name, redactor.text(&value.to_string_lossy())))
        });
        Self {
            version: cli::version(),
            system: format!("{name}{kernel}, {}", env::consts::ARCH),
            cpu: brand.filter(|brand| !brand.is_empty()).unwrap_or("unknown").to_owned(),
            instruction_set: None,
            threads: None,
            memory_bytes: system.as_ref().map(System::total_memory),
            memory_free_bytes: memory::available(),
            variables: variables.collect(),
        }
    }
}
