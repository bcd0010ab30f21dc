//! The builds of NVRTC that sconce can download. Each is one of NVIDIA's Python wheels, which are zip files.

use std::env::consts::ARCH;

/// NVIDIA's own server for its wheels.
pub(super) const SERVER: &str = "https://pypi.nvidia.com";

#[derive(Clone, Copy)]
pub struct Package {
    pub version: &'static str,
    /// The host's processor, as Rust names it.
    pub arch: &'static str,
    pub bytes: u64,
    pub sha256: &'static str,
}

/// The newest versions come first. Both compile for every GPU from Turing to Blackwell that their drivers know, and
/// their machine code runs on any driver of their major version.
const PACKAGES: [Package; 4] = [
    Package {
        version: "13.0.88",
        arch: "x86_64",
        bytes: 90_215_200,
        sha256: "ad9b6d2ead2435f11cbb6868809d2adeeee302e9bb94bcf0539c7a40d80e8575",
    },
    Package {
        version: "13.0.88",
        arch: "aarch64",
        bytes: 43_015_449,
        sha256: "d27f20a0ca67a4bb34268a5e951033496c5b74870b868bacd046b1b8e0c3267b",
    },
    Package {
        version: "12.9.86",
        arch: "x86_64",
        bytes: 89_568_129,
        sha256: "210cf05005a447e29214e9ce50851e83fc5f4358df8b453155d5e1918094dcb4",
    },
    Package {
        version: "12.9.86",
        arch: "aarch64",
        bytes: 44_528_905,
        sha256: "096d4de6bda726415dfaf3198d4f5c522b8e70139c97feef5cd2ca6d4cd9cead",
    },
];

impl Package {
    /// The package for this machine, whose driver runs this major version of CUDA.
    pub fn for_this_machine(driver_major: usize) -> Option<Self> {
        Self::choose(ARCH, driver_major).filter(|_| cfg!(all(target_os = "linux", target_env = "gnu")))
    }

    pub fn exists_for_this_machine() -> bool {
        Self::for_this_machine(usize::MAX).is_some()
    }

    pub(super) fn choose(arch: &str, driver_major: usize) -> Option<Self> {
        PACKAGES.into_iter().find(|package| package.arch == arch && package.major() <= driver_major)
    }

    fn major(&self) -> usize {
        self.version.split('.').next().and_then(|major| major.parse().ok()).expect("a version starts with a number")
    }

    /// The wheel's project, and the folder of the libraries in the wheel.
    fn layout(&self) -> (&'static str, &'static str) {
        match self.major() {
            12 => ("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib"),
            _ => ("nvidia-cuda-nvrtc", "nvidia/cu13/lib"),
        }
    }

    fn stem(&self) -> String {
        format!("{}-{}", self.layout().0.replace('-', "_"), self.version)
    }

    pub fn file_name(&self) -> String {
        let platform = match self.arch {
            "x86_64" => "manylinux2010_x86_64.manylinux_2_12_x86_64",
            _ => "manylinux2014_aarch64.manylinux_2_17_aarch64",
        };
        format!("{}-py3-none-{platform}.whl", self.stem())
    }

    pub fn url(&self) -> String {
        format!("{SERVER}/{}/{}", self.layout().0, self.file_name())
    }

    /// The paths in the wheel of the compiler, of the library that it needs, and of their licence.
    pub fn members(&self) -> [String; 3] {
        let (_, folder) = self.layout();
        let (major_and_minor, _) = self.version.rsplit_once('.').expect("a version has three parts");
        [
            format!("{folder}/libnvrtc.so.{}", self.major()),
            format!("{folder}/libnvrtc-builtins.so.{major_and_minor}"),
            format!("{}.dist-info/licenses/License.txt", self.stem()),
        ]
    }
}
