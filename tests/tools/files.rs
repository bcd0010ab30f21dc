//! The built-in tools that read, and the bounds of the working folder.

use std::os::unix::fs::symlink;

use crate::*;

#[test]
fn no_path_leads_out_of_the_working_folder() {
    let mut bench = Bench::built_in("");
    let outside = bench.sandbox.write("outside/note.txt", "private");
    bench.sandbox.write("work-2/note.txt", "private");
    let inside = bench.sandbox.write("work/sub/a.txt", "public");
    let links =
        [("up", "../outside"), ("file", "../outside/note.txt"), ("dangling", "../outside/new.txt"), ("loop", "loop")];
    links.iter().for_each(|(name, target)| symlink(target, bench.sandbox.path("work").join(name)).unwrap());
    symlink(&inside, bench.sandbox.path("work/near")).unwrap();
    let paths = "../outside/note.txt ../outside/absent ../work-2/note.txt up up/note.txt up/new/a file dangling loop \
                 sub/../../outside/note.txt absent/../../outside/new.txt up/../outside/note.txt ..";
    for path in paths.split(' ').chain(outside.to_str()) {
        for (tool, mut arguments) in [
            ("read_file", json!({})),
            ("list_files", json!({})),
            ("search_files", json!({"pattern": "."})),
            ("edit_file", json!({"old_text": "private", "new_text": "x"})),
            ("write_file", json!({"text": "x"})),
        ] {
            arguments["path"] = path.into();
            assert!(bench.preview(tool, arguments.clone()).is_err(), "{tool} {path}");
            assert_has(&bench.failed(tool, arguments), &["cannot be used"]);
        }
    }
    for glob in ["../outside/*", "/**/note.txt"] {
        bench.failed("search_files", json!({"pattern": "private", "glob": glob}));
    }
    for glob in ["up/*", "**"] {
        let found = bench.done("search_files", json!({"pattern": "private", "glob": glob}));
        assert!(found.starts_with("[No line matches.]"), "{found}");
    }
    assert_eq!(fs::read_dir(outside.parent().unwrap()).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(outside).unwrap(), "private");
    for path in ["near", "sub/../sub/a.txt", "../work/sub/a.txt", inside.to_str().unwrap()] {
        assert_eq!(bench.done("read_file", json!({"path": path})), "public");
    }
}

#[test]
fn credentials_and_settings_are_not_given_to_a_model() {
    let sandbox = Sandbox::new();
    let key = format!("-----BEGIN {0}-----\n{1}\n-----END {0}-----\n", "PRIVATE KEY", "Ab1".repeat(20));
    let files = [(".env", "A=Ab1"), ("notes.txt", &key), (".git/config", "Ab1"), ("sconce/mcp.json", "{} // Ab1")];
    files.iter().for_each(|(name, text)| drop(sandbox.write(name, text)));
    symlink(".env", sandbox.path("harmless.txt")).unwrap();
    let places = Places { working_folder: sandbox.path(""), ..places(&sandbox) };
    let mut bench = Bench::start(sandbox, Some(&[]));
    bench.toolbox = Toolbox::start(places, Some(vec!["files".into(), "edit".into()]));
    for path in [".env", "harmless.txt", "notes.txt", ".git/config", "sconce/mcp.json"] {
        bench.failed("read_file", json!({"path": path}));
    }
    assert_has(
        &bench.failed("read_file", json!({"path": "notes.txt", "first_line": 2, "last_line": 2})),
        &["private key"],
    );
    for glob in ["**", ".*", "*.json"] {
        assert!(!bench.done("search_files", json!({"pattern": "Ab1", "glob": glob})).contains("Ab1"));
    }
    for path in [".git/hooks/pre-commit", "sconce/mcp.json", "sconce/config.toml", "sconce/personas/p.md"] {
        assert_has(&bench.failed("write_file", json!({"path": path, "text": "x"})), &["cannot be used"]);
    }
    for glob in ["/*", "../*"] {
        assert_has(&bench.failed("list_files", json!({"glob": glob})), &["a glob starts at"]);
    }
}

#[test]
fn a_long_file_is_read_in_parts_that_join_up() {
    let mut bench = Bench::built_in("tool_result_kb = 0.3");
    let text: String = (1..=50).map(|number| format!("line {number:04}\n")).collect();
    bench.sandbox.write("work/a.txt", text.replace('\n', "\r\n"));
    let first = bench.done("read_file", json!({"path": "a.txt"}));
    assert_has(&first, &["lines 1 to 30 of 50, and first_line 31 reads on"]);
    bench.told(Code::ToolResultCut);
    let second = bench.done("read_file", json!({"path": "a.txt", "first_line": 31, "last_line": 99}));
    assert_eq!(first[..300].to_owned() + &second, text + "[Lines 31 to 50 of 50.]");
    assert_has(&bench.failed("read_file", json!({"path": "a.txt", "first_line": 51})), &["has 50 lines"]);
}

#[test]
fn each_kind_of_file_is_read_or_named() {
    let mut bench = Bench::built_in("");
    let page = "<!doctype html><html><body><p>Hi</p></body></html>";
    for (name, bytes, expected) in
        [("a.html", page.as_bytes(), page), ("b", b"\xff\xfeh\0i\0", "hi"), ("c", b"", "[The file is empty.]")]
    {
        bench.sandbox.write(&format!("work/{name}"), bytes);
        assert_eq!(bench.done("read_file", json!({"path": name})), expected);
    }
    bench.sandbox.write("work/binary", b"\x7fELF\0\0\0");
    assert!(std::process::Command::new("mkfifo").arg(bench.sandbox.path("work/pipe")).status().unwrap().success());
    for (path, expected) in
        [("binary", "binary"), ("pipe", "not a regular file"), (".", "folder"), ("x/y", "no such file")]
    {
        assert_has(&bench.failed("read_file", json!({"path": path})), &[expected]);
    }
    assert_has(&bench.failed("read_file", json!({"file": "b"})), &["arguments are wrong", "path"]);
}

#[test]
fn listing_and_searching_follow_gits_rules_and_count_what_they_skip() {
    let mut bench = Bench::built_in("");
    let long = format!("{}Needle{}", "é".repeat(1000), "y".repeat(1000));
    for (name, text) in
        [(".gitignore", "out/"), ("out/a.rs", "needle"), ("src/a.rs", "one\nneedle\n"), ("src/b/c.js", &long)]
    {
        bench.sandbox.write(&format!("work/{name}"), text);
    }
    let skipped = "[Left out: hidden: 1, ignored by git: 1.]";
    assert_eq!(bench.done("list_files", json!({})), format!("src/\nsrc/a.rs\nsrc/b/\nsrc/b/c.js\n{skipped}"));
    assert_eq!(bench.done("list_files", json!({"path": "src", "glob": "*.{js,py}"})), "src/b/c.js");
    assert_eq!(bench.done("search_files", json!({"pattern": "ne+dle", "path": "src/a.rs"})), "src/a.rs:2: needle");
    let found = bench.done("search_files", json!({"pattern": "needle"}));
    assert!(found.starts_with("src/a.rs:2: needle\nsrc/b/c.js:1: …é") && found.len() < 450, "{found}");
    assert_has(&found, &["éNeedley", skipped]);
    assert!(!bench.done("search_files", json!({"pattern": "Needle"})).contains("a.rs"));
    assert_has(&bench.failed("search_files", json!({"pattern": "f("})), &["not a valid regular expression"]);

    bench.sandbox.write("work/many.txt", "needle\n".repeat(5000));
    assert_has(&bench.done("search_files", json!({"pattern": "needle"})), &["was cut", "more matches"]);
    bench.told(Code::ToolResultCut);
}
