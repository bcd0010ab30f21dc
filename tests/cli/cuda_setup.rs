//! A machine that has NVIDIA's driver and no NVRTC, in the commands and in the chat.

use crate::assert_has;
use crate::support::Sandbox;

#[test]
fn setup_says_why_there_is_nothing_to_download() {
    let mut sandbox = Sandbox::new();
    // A real GPU is hidden, and the source is one that would fail.
    sandbox.set("CUDA_VISIBLE_DEVICES", "").set("SCONCE_NVRTC_SOURCE", "nowhere");
    let refusal = sandbox.run(&["setup", "cuda", "--yes", "--json"]).expect(1).diagnostic("device-unavailable");
    let has_cuda = cfg!(all(feature = "cuda", target_os = "linux"));
    assert_has(&refusal, &[if has_cuda { "with a driver for CUDA 12" } else { "has no cuda back end" }]);
    assert!(!sandbox.path("sconce/nvrtc").exists());
}

#[cfg(all(feature = "cuda", target_os = "linux"))]
mod simulated {
    use std::path::PathBuf;
    use std::{env, fs};

    use super::*;
    use crate::support::pty::{DOWN, ENTER, IDLE, Pty, TAB};
    use crate::support::{MockServer, Response};
    use crate::with_tiny;

    const QUESTION: &str = "Download NVRTC 13.0.88?";
    const READY: &str = "Enter confirm";
    const CHOSEN: &str = "› Yes, download";

    /// A sandbox whose only library is the simulator, and whose NVRTC comes from `mirror`.
    fn with_driver(mirror: &MockServer) -> Sandbox {
        let folders = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let simulator = env::split_paths(&folders).find(|it| it.join("libcuda.so").exists()).expect("the simulator");
        let mut sandbox = with_tiny();
        sandbox.set("SCONCE_NO_GPU", "").set("LD_LIBRARY_PATH", simulator).set("SCONCE_NVRTC_SOURCE", mirror.url());
        sandbox
    }

    fn refusing() -> MockServer {
        MockServer::start(|_| Response::new(403, ""))
    }

    #[test]
    #[ignore = "needs the simulator, on a machine without the CUDA toolkit"]
    fn commands_name_the_download_and_make_none_unasked() {
        let mirror = refusing();
        let mut sandbox = with_driver(&mirror);
        let fallback = sandbox.run(&["inspect", "tiny", "--json"]).expect(0).diagnostic("device-fallback");
        assert_has(&fallback, &["NVRTC", "runs on the CPU", "`sconce setup cuda`"]);
        let unasked = sandbox.run_with_input(&["setup", "cuda"], b"y\n").expect(2);
        assert_has(&unasked.stderr, &["NVRTC 13.0.88", " MB", "127.0.0.1", "docs.nvidia.com/cuda/eula", "--yes"]);
        let mut terminal = Pty::start(&sandbox, &["setup", "cuda"]);
        terminal.see("[y/N]").press(ENTER).see("Nothing was downloaded.");
        assert_eq!((terminal.exit_status().exit_code(), mirror.requests().len()), (1, 0));
        Pty::start(&sandbox, &["setup", "cuda"]).see("[y/N]").press("y\r").see("403 Forbidden");

        sandbox.set("SCONCE_SIMULATE_DRIVER", "12040");
        assert_has(&sandbox.run(&["setup", "cuda", "--yes"]).expect(1).stderr, &["NVRTC 12.9.86", "download-failed"]);
        // No NVRTC would help this driver.
        sandbox.set("SCONCE_SIMULATE_DRIVER", "11080");
        let too_old = sandbox.run(&["inspect", "tiny", "--json"]).expect(0).diagnostic("device-fallback");
        assert!(too_old.contains("CUDA 11.8") && !too_old.contains("setup"), "{too_old}");
        assert_has(&sandbox.run(&["setup", "cuda", "--yes"]).expect(1).stderr, &["CUDA 11.8"]);
        assert_eq!(mirror.requests().len(), 2);
    }

    #[test]
    #[ignore = "needs the simulator, on a machine without the CUDA toolkit"]
    fn the_chat_asks_once_and_keeps_its_model_if_the_download_fails() {
        let mirror = refusing();
        let sandbox = with_driver(&mirror);
        let mut chat = Pty::start(&sandbox, &["tiny"]);
        chat.see(QUESTION).see("docs.nvidia.com/cuda/eula").see(READY).press(ENTER).see("Nothing was downloaded.");
        chat.send("/set context 96").see("context 96").see(IDLE).see_no(QUESTION);

        let mut chat = Pty::start(&sandbox, &["tiny"]);
        chat.see(READY).press(DOWN).see(CHOSEN).paste("yes").see("› yes").see("› No, not now");
        chat.press(ENTER).see("Nothing was downloaded.").see_no(QUESTION).see("› yes");
        assert_eq!(mirror.requests().len(), 0);

        let mut chat = Pty::start(&sandbox, &["tiny"]);
        chat.see(QUESTION).press("no").see("› no").see("Tab choose").press(TAB).see(CHOSEN).press(ENTER);
        chat.see("tiny stays loaded.").see("403").see_no(QUESTION).see("› no");
    }

    #[test]
    #[ignore = "needs the simulator, on a machine without the CUDA toolkit"]
    fn each_copy_of_nvrtc_that_cannot_be_used_is_named() {
        let sandbox = with_driver(&refusing());
        for folder in ["sconce/nvrtc/first", "sconce/nvrtc/second"].map(|it| sandbox.path(it)) {
            fs::create_dir_all(&folder).unwrap();
            for name in ["libnvrtc.so.13", "libnvrtc-builtins.so.13.0"] {
                fs::write(folder.join(name), "damaged").unwrap();
            }
        }
        let fallback = sandbox.run(&["inspect", "tiny", "--json"]).expect(0).diagnostic("device-fallback");
        assert_has(&fallback, &["first/libnvrtc.so.13: ", "second/libnvrtc.so.13: ", "could not be loaded"]);
    }

    /// `pip download --no-deps nvidia-cuda-nvrtc==13.0.88` gets the wheel.
    #[test]
    #[ignore = "needs the simulator, no CUDA toolkit, and the folder of NVIDIA's wheel in SCONCE_TEST_WHEELS"]
    fn the_chat_moves_to_the_gpu_whose_cached_kernels_then_need_no_compiler() {
        let wheels = PathBuf::from(env::var_os("SCONCE_TEST_WHEELS").expect("the folder of the wheel"));
        let mirror = MockServer::start(move |it| Response::new(200, fs::read(wheels.join(&it.path[1..])).unwrap()));
        let sandbox = with_driver(&mirror);
        let mut chat = Pty::start(&sandbox, &["tiny"]);
        chat.see(READY).press(DOWN).see(CHOSEN).press(ENTER).see("preparing the GPU").see(IDLE).see("cuda");
        drop(chat);
        assert_has(&sandbox.run(&["setup", "cuda"]).expect(0).stdout, &["is ready, with NVRTC 13.0"]);
        assert_eq!(mirror.requests().len(), 1);

        fs::remove_dir_all(sandbox.path("sconce/nvrtc")).unwrap();
        let run = sandbox.run(&["inspect", "tiny", "--json"]).expect(0);
        assert_eq!(run.json()["device"], "cuda");
        assert_has(&run.stdout, &["NVRTC 13.0's cached kernels"]);
        let kernels = fs::read_dir(sandbox.path("sconce/kernels")).unwrap().map(|entry| entry.unwrap().path());
        let is_matvec = |file: &PathBuf| String::from_utf8_lossy(&fs::read(file).unwrap()).contains(".entry matvec");
        kernels.filter(is_matvec).for_each(|file| fs::remove_file(file).unwrap());
        let run = sandbox.run(&["inspect", "tiny", "--json"]).expect(0);
        assert_has(&run.diagnostic("device-fallback"), &["matvec is not in the cache", "`sconce setup cuda`"]);
        assert_eq!(run.json()["device"], "cpu");
    }
}
