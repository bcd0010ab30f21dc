//! Naming a draft model, with `--draft` and in `models.toml`.

use serde_json::Value;

use crate::assemble::assemble;
use crate::support::{Sandbox, openai};
use crate::{assert_has, online, with_server, with_tiny};

fn drafter(sandbox: &Sandbox, arguments: &[&str]) -> Value {
    sandbox.run(&[&["inspect", "--json"], arguments].concat()).expect(0).json()["drafter"].clone()
}

#[test]
fn a_flag_wins_over_an_entry_whose_path_starts_at_its_own_folder() {
    let sandbox = with_tiny();
    let entries = "[models.main]\nsource = '../tiny'\ndraft = 'beside'\n[models.named]\nsource = '../other'";
    sandbox.write("sconce/models.toml", entries);
    assemble("qwen3", &sandbox.path("sconce/beside"));
    assemble("llama", &sandbox.path("other"));
    assert_has(drafter(&sandbox, &["main"]).as_str().unwrap(), &["beside"]);
    assert_has(drafter(&sandbox, &["main", "--draft", "named"]).as_str().unwrap(), &["other"]);
    assert_eq!(drafter(&sandbox, &["main", "--draft", "off"]), Value::Null);
    assert_has(&sandbox.run(&["inspect", "tiny", "--draft", "other"]).expect(0).stdout, &["  drafter    other"]);

    let ask = |draft| {
        let arguments = ["ask", "-m", "main", "Hi", "--temperature", "0", "--max-tokens", "12", "--draft", draft];
        sandbox.run(&arguments).expect(0).stdout
    };
    assert_eq!(ask("named"), ask("off"));
}

#[test]
fn a_missing_draft_model_is_refused_before_anything_is_downloaded() {
    let (hub, sandbox) = online();
    assemble("qwen3", &sandbox.path("tiny"));
    for repository in ["tiny/main", "tiny/draft"] {
        hub.add_folder(repository, &sandbox.path("tiny"));
    }
    let refusal = sandbox.run(&["ask", "-m", "tiny/main", "Hi", "--draft", "tiny/draft", "--json"]).expect(1);
    assert_has(&refusal.diagnostic("model-not-found"), &["draft model of main", "sconce pull tiny/draft"]);
    sandbox.write("sconce/models.toml", "[models.main]\nsource = '../tiny'\ndraft = './absent'");
    let refusal = sandbox.run(&["inspect", "main", "--json"]).expect(1);
    assert_has(&refusal.diagnostic("model-not-found"), &["./absent", "remove draft from its entry"]);
    assert!(hub.requests().is_empty());

    sandbox.run(&["pull", "tiny/draft"]).expect(0);
    assert!(drafter(&sandbox, &["main", "--draft", "tiny/draft"]).is_string());
}

#[test]
fn servers_scores_and_benchmarks_use_no_draft_model_and_say_so() {
    let server = openai::serve([openai::says("Fine.")]);
    let sandbox = with_server(&server, "[models.main]\nsource = '../tiny'\ndraft = './absent'");
    assemble("qwen3", &sandbox.path("tiny"));
    let run = |line: &str| sandbox.run(&line.split(' ').chain(["--json"]).collect::<Vec<_>>());
    assert_has(&run("ask -m far Hi --draft tiny").expect(0).diagnostic("draft-unused"), &["runs on a server"]);
    assert_has(&run("inspect tiny --draft far").expect(1).diagnostic("input-invalid"), &["runs on a server"]);
    assert_has(&run("bench tiny -p 0 -n 1 -r 1 --draft tiny").expect(0).diagnostic("draft-unused"), &["Only replies"]);
    assert_eq!(run("score main --tokens 1,2").expect(0).json()["diagnostics"], Value::Array(Vec::new()));
}
