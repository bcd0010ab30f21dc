//! The `mmproj` file of a GGUF: on the Hub, in Ollama's store, and in `models.toml`.

use std::fs;

use serde_json::{Value, json};

use super::{png, run};
use crate::assemble::{assemble, files, vision_case};
use crate::support::Sandbox;
use crate::support::pty::Pty;
use crate::{assert_has, column, downloaded, offer, online};

const ASK: &str = "-f a.png --max-tokens 1 --threads 1";

/// The files of a tiny GGUF that can see, and of its `mmproj`. The sandbox gets the picture `a.png`.
fn model_and_projector(sandbox: &Sandbox) -> [Vec<u8>; 2] {
    let folder = tempfile::tempdir().unwrap();
    let model = assemble(&vision_case("gguf-idefics3"), folder.path());
    sandbox.write("a.png", png(20, 20));
    [model, files(folder.path(), "*mmproj*").remove(0)].map(|path| fs::read(path).unwrap())
}

/// Puts one model into Ollama's store twice: as `eye` with a projector layer, and as `bare` without.
fn add_ollama_models(sandbox: &Sandbox) {
    let [model, projector] = model_and_projector(sandbox);
    sandbox.write("ollama/blobs/sha256-ab", model);
    sandbox.write("ollama/blobs/sha256-cd", projector);
    let layer = |kind: &str, blob: &str| json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{blob}")});
    let library = "ollama/manifests/registry.ollama.ai/library";
    sandbox.write(&format!("{library}/bare/latest"), json!({"layers": [layer("model", "ab")]}).to_string());
    sandbox.write(
        &format!("{library}/eye/latest"),
        json!({"layers": [layer("model", "ab"), layer("projector", "cd")]}).to_string(),
    );
}

#[test]
fn an_mmproj_is_downloaded_only_when_asked_for_and_goes_with_its_last_model() {
    let (hub, sandbox) = online();
    let [model, projector] = model_and_projector(&sandbox);
    hub.add("o/m", "Q8_0/m-Q8_0.gguf", model.clone());
    hub.add("o/m", "m-Q4_0.gguf", model);
    hub.add("o/m", "mmproj-F16.gguf", projector.clone());
    offer(&hub, "o/m", "mmproj-F32.gguf");
    assert_has(&run(&sandbox, "pull o/m:Q4_0").expect(0).stderr, &["`sconce pull o/m:Q4_0 --projector`"]);
    let refusal = run(&sandbox, &format!("ask -m o/m:Q8_0 {ASK}")).expect(1).diagnostic("vision-unavailable");
    assert_has(&refusal, &["`sconce pull o/m:Q8_0 --projector`"]);
    assert!(downloaded(&hub).iter().all(|name| !name.contains("mmproj")));

    // The repository has moved on, so the `mmproj` comes into another snapshot than the models are in.
    hub.misbehave(|_, response| response.with("x-repo-commit", "1".repeat(40)));
    let pulled = run(&sandbox, "pull o/m:Q4_0 --projector").expect(0).json();
    assert_eq!(pulled["downloaded_bytes"], projector.len());
    run(&sandbox, &format!("ask -m o/m:Q8_0 {ASK}")).expect(0);
    assert_eq!(column(&run(&sandbox, "list").json(), "name"), ["o/m:Q4_0", "o/m:Q8_0"]);

    run(&sandbox, "rm o/m:Q4_0").expect(0);
    assert_eq!(fs::read(pulled["projector"].as_str().unwrap()).unwrap(), projector);
    run(&sandbox, "rm o/m:Q8_0").expect(0);
    assert!(!sandbox.path("hub/models--o--m").exists());
}

#[test]
fn a_repository_without_an_mmproj_says_so_and_a_folder_needs_none() {
    let (hub, sandbox) = online();
    hub.add("o/m", "m.gguf", model_and_projector(&sandbox)[0].clone());
    assert_has(&run(&sandbox, "pull o/m --projector").expect(1).diagnostic("model-not-found"), &["no mmproj"]);
    hub.add_folder("o/folder", &assemble(&vision_case("idefics3"), &sandbox.path("folder")));
    let path = run(&sandbox, "pull o/folder --projector").expect(0).json()["path"].as_str().unwrap().to_owned();
    assert!(fs::exists(path + "/preprocessor_config.json").unwrap());
    run(&sandbox, &format!("ask -m o/folder {ASK}")).expect(0);
}

#[test]
fn ollamas_layer_and_an_entrys_key_name_the_mmproj_which_a_quantized_copy_leaves_behind() {
    let sandbox = Sandbox::new();
    add_ollama_models(&sandbox);
    let refusal = run(&sandbox, &format!("ask -m bare {ASK}")).expect(1).diagnostic("vision-unavailable");
    assert_has(&refusal, &["mmproj", "projector in models.toml"]);

    sandbox.write("sconce/models.toml", "[models.mine]\nsource = 'bare'\nprojector = '../ollama/blobs/sha256-cd'");
    for name in ["eye", "mine"] {
        run(&sandbox, &format!("ask -m {name} {ASK}")).expect(0);
        run(&sandbox, &format!("ask -m {name} {ASK} --dry-run")).expect(0);
    }

    for name in ["eye", "mine"] {
        let quantized = run(&sandbox, &format!("quantize {name} --to q8_0 --threads 1 -o {name}.gguf")).expect(0);
        assert_has(&quantized.diagnostic("tower-not-copied"), &["cannot see pictures", "sha256-cd"]);
    }
    let quantized = run(&sandbox, "quantize bare --to q8_0 --threads 1 -o bare.gguf").expect(0);
    assert!(!quantized.stdout.contains("tower-not-copied"));

    // A faulty file that the user did not name costs only the pictures.
    sandbox.write("ollama/blobs/sha256-cd", "damaged");
    run(&sandbox, "ask -m eye Hi --max-tokens 1").expect(0);
    run(&sandbox, &format!("ask -m eye {ASK}")).expect(1).diagnostic("vision-unavailable");
    assert_has(&run(&sandbox, "ask -m mine Hi").expect(1).diagnostic("file-corrupt"), &["sha256-cd"]);
}

#[test]
fn the_picker_says_that_a_quantized_copy_cannot_see() {
    let sandbox = Sandbox::new();
    add_ollama_models(&sandbox);
    // A copy is offered only for a slow model, so the measured speed is lowered.
    run(&sandbox, "bench eye -p 0 -n 16 -r 1").expect(0);
    let mut speeds: Value = serde_json::from_slice(&fs::read(sandbox.path("sconce/speeds.json")).unwrap()).unwrap();
    speeds["models"][0]["rates"] = json!([0.5]);
    sandbox.write("sconce/speeds.json", speeds.to_string());
    let mut chat = Pty::start(&sandbox, &[]);
    chat.see("eye").press("eye").see("› eye").see("Ctrl+Q quantize").ctrl('q').see("It cannot see pictures.");
}
