//! Persona files, as `sconce ask` reads them.

use serde_json::json;

use crate::{answering, assert_has, last_messages};

const TUTOR: &str = "---\ndescription: Teaches\ntemperature: 0.5\nstop: [END]\n---\nBe patient.\n\nAsk: why?\n";

#[test]
fn a_persona_lies_between_the_flags_and_the_models_entry() {
    let (sandbox, server) = answering(&["Yes."]);
    let entry = crate::support::openai::entry("far", &server) + "system = 'Entry.'\ntemperature = 1\nmax_tokens = 9";
    sandbox.write("sconce/models.toml", entry);
    sandbox.write("sconce/personas/tutor.md", TUTOR);
    sandbox.write("turns.json", r#"[{"role": "system", "content": "File."}]"#);
    let ask = |flags: &str| {
        let run = sandbox.run(&format!("ask -m far Hi {flags}").split_whitespace().collect::<Vec<_>>()).expect(0);
        let request = server.requests().last().unwrap().json();
        assert_eq!(request["max_tokens"], 9);
        (request["messages"][0]["content"].as_str().unwrap().to_owned(), request["temperature"].as_f64().unwrap(), run)
    };
    let prompt = "Be patient.\n\nAsk: why?";
    sandbox.write("sconce/config.toml", "persona = 'tutor'");
    assert_has(&ask("").2.stderr, &["The persona is tutor."]);
    for (flags, system, temperature) in [
        ("", prompt, 0.5),
        ("--persona off", "Entry.", 1.0),
        ("--system Flag. --temperature 0.25", "Flag.", 0.25),
        ("--messages turns.json", "File.", 1.0),
        ("--messages turns.json --persona tutor", prompt, 0.5),
    ] {
        let found = ask(flags);
        assert_eq!((found.0.as_str(), found.1), (system, temperature), "{flags}");
    }
}

#[test]
fn a_conversation_keeps_its_persona_until_another_is_chosen() {
    let (sandbox, server) = answering(&["Yes."]);
    let file = sandbox.write("sconce/personas/tutor.md", "Teach.");
    sandbox.run(&["ask", "-m", "far", "--system", "Old.", "One"]).expect(0);
    sandbox.run(&["ask", "-c", "--persona", "tutor", "Two"]).expect(0);
    std::fs::remove_file(file).unwrap();
    assert_eq!(sandbox.run(&["ask", "-c", "Three", "--json"]).expect(0).json()["persona"], "tutor");
    assert_eq!(last_messages(&server)[0], "system: Teach.");
    assert_has(&sandbox.run(&["history", "export", "last"]).stdout, &["Persona: tutor\n", "## System\n\nTeach."]);
    sandbox.run(&["ask", "-c", "--persona", "off", "Four"]).expect(0);
    assert_eq!(last_messages(&server)[0], "user: One");
}

#[test]
fn a_file_reads_alike_however_it_was_saved() {
    let (sandbox, server) = answering(&["Yes."]);
    let utf16: Vec<u8> = format!("\u{feff}{TUTOR}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let toml = TUTOR.replace("---", "+++").replace(": Teaches", " = 'x'").replace(": 0.5", " = 0.5");
    for saved in [
        format!("\u{feff}{}", TUTOR.replace('\n', "\r\n")).into_bytes(),
        format!("\n{}", TUTOR.replace("---\n", "--- \n\n").replace(" [END]", "\n  - END # last")).into_bytes(),
        toml.replace(": [END]", " = ['END']").into_bytes(),
        TUTOR.replace('\n', " \t\n").into_bytes(),
        utf16,
    ] {
        sandbox.write("sconce/personas/tutor.md", &saved);
        let run = sandbox.run(&["ask", "-m", "far", "--persona", "tutor", "Hi"]).expect(0);
        let request = server.requests().last().unwrap().json();
        assert_eq!(
            (run.stderr.as_str(), &request["temperature"], &request["stop"]),
            ("", &json!(0.5), &json!(["END"]))
        );
        assert_eq!(last_messages(&server)[0], "system: Be patient.\n\nAsk: why?");
    }
    sandbox.write("sconce/personas/ruled.md", "---\nNote: be brief.\n---\nAlways.");
    sandbox.run(&["ask", "-m", "far", "--persona", "ruled", "Hi"]).expect(0);
    assert_eq!(last_messages(&server)[0], "system: ---\nNote: be brief.\n---\nAlways.");
}

#[test]
fn a_mistake_is_placed_and_costs_only_its_key() {
    let (sandbox, server) = answering(&["Yes."]);
    let ask = |name| sandbox.run(&["ask", "-m", "far", "--persona", name, "Hi", "--json"]);
    for (line, cause) in [
        ("temprature: 1", "Did you mean temperature?"),
        ("temperature: 0,5", "expected a number"),
        ("top_p: 7", "top"),
        ("context: 4096", "models.toml"),
        ("stop: [a", "not valid YAML"),
        ("max_tokens: 4", "set above"),
    ] {
        sandbox.write("sconce/personas/tutor.md", format!("---\nmax_tokens: 3\n{line}\n---\nTeach."));
        assert_has(&ask("tutor").expect(0).diagnostic("settings-invalid"), &["tutor.md:3", cause]);
        assert_eq!(server.requests().last().unwrap().json()["max_tokens"], 3);
    }
    sandbox.write("sconce/personas/open.md", "---\ntemperature: 1\nTeach.");
    sandbox.write("sconce/other.md", "Outside.");
    for (name, cause) in [
        ("tutr", "Did you mean tutor?"),
        ("../other", "no persona"),
        ("zzz", "The personas are "),
        ("open", "never closed"),
    ] {
        assert_has(&ask(name).expect(1).diagnostic("input-invalid"), &[cause]);
    }
}
