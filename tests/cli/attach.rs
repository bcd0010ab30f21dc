//! `sconce ask --file`, and documents in a pipe.

use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::json;

use crate::support::documents::{docx, pdf};
use crate::{answering, assert_has, last_messages, with_tiny};

#[test]
fn files_globs_folders_and_ranges_come_before_the_prompt_in_the_order_typed() {
    let (sandbox, server) = answering(&["Seen."]);
    for (name, text) in [("z.txt", "one\r\ntwo\r\nthree"), ("p/b.rs", "```"), ("p/a.rs", "A"), ("q/c.md", "C")] {
        sandbox.write(name, text);
    }
    let arguments = ["ask", "-m", "far", "-f", "z.txt:2-3", "--file", "p", "-f", "**/*.md", "-f", "p/a.rs", "Why?"];
    let run = sandbox.run_with_input(&arguments, b"piped").expect(0);
    let expected = "File z.txt:2-3:\n```\ntwo\nthree\n```\n\nFile p/b.rs:\n````\n```\n````\n\n\
                    File q/c.md:\n```\nC\n```\n\nFile p/a.rs:\n```\nA\n```\n\nWhy?\n\npiped";
    assert_eq!(last_messages(&server), [format!("user: {expected}")]);
    assert_eq!(run.stdout, "Seen.");
    assert_has(&run.stderr, &["Attached z.txt:2-3 (about 3 tokens)", "Attached p/b.rs", "Attached q/c.md"]);
}

#[test]
fn what_a_folder_leaves_out_is_named_and_reaches_no_server() {
    let (sandbox, server) = answering(&["Seen."]);
    for name in ["p/.env", "p/id_rsa", "p/build/out", "p/mine.log", "outside"] {
        sandbox.write(name, "PRIVATE");
    }
    sandbox.write("p/.gitignore", "build/\n");
    sandbox.write(".config/git/ignore", "*.log\n");
    sandbox.write("p/logo.png", b"\x89PNG\r\n\x1a\n\0\0PRIVATE");
    for name in ["p/a b (1).txt", "p/-é[x]*.txt", "p/\x1b[2J"] {
        sandbox.write(name, "public");
    }
    symlink("../outside", sandbox.path("p/link")).unwrap();
    assert!(Command::new("mkfifo").arg(sandbox.path("p/pipe")).status().unwrap().success());

    let run = sandbox.run(&["ask", "-m", "far", "-f", "p", "Well?", "--json"]).expect(0);
    let sent = last_messages(&server).concat();
    assert!(!sent.contains("PRIVATE") && sent.matches("public").count() == 3, "{sent}");
    assert_eq!(run.json()["files"][2], json!({"name": "p/a b (1).txt", "document": null, "bytes": 6, "tokens": null}));
    assert_eq!(run.json()["left_out"].as_array().unwrap().len(), 8);
    assert_has(
        &run.stderr,
        &[
            "Attached p (3 files, about 5 tokens): p/␛[2J, p/-é[x]*.txt, p/a b (1).txt\n",
            "Left out (hidden): p/.env, p/.gitignore\n",
            "Left out (ignored by git): p/build/, p/mine.log\n",
            "Left out (credentials): p/id_rsa\n",
            "Left out (picture): p/logo.png\n",
            "Left out (special file): p/pipe\n",
            "Left out (link that leads outside): p/link\n",
        ],
    );

    let asked = server.requests().len();
    for (path, cause) in
        [("/dev/null", "not a regular file"), ("p/logo.png", "PNG file is damaged"), ("p/no", "No such file")]
    {
        let run = sandbox.run(&["ask", "-m", "far", "-f", "p/.env", "-f", path, "--json"]).expect(1);
        assert_has(&run.diagnostic("input-invalid"), &[path, cause]);
    }
    assert_eq!(server.requests().len(), asked);
    sandbox.run(&["ask", "-m", "far", "-f", "p/.env", "-f", "p/-é[x]*.txt"]).expect(0);
    assert_has(&last_messages(&server).concat(), &["PRIVATE", "public"]);
}

/// Other systems' disks take no such name.
#[test]
#[cfg(target_os = "linux")]
fn a_name_that_is_not_utf8_is_left_out() {
    let (sandbox, _server) = answering(&["Seen."]);
    let name: &std::ffi::OsStr = std::os::unix::ffi::OsStrExt::from_bytes(b"caf\xe9");
    std::fs::write(sandbox.write("p/a", "A").with_file_name(name), "B").unwrap();
    let run = sandbox.run(&["ask", "-m", "far", "-f", "p", "--json"]).expect(0);
    assert_eq!(run.json()["left_out"], json!([{"name": "p/caf\u{FFFD}", "reason": "name is not UTF-8"}]));
}

#[test]
fn files_that_cannot_fit_are_refused_before_anything_is_sent() {
    let sandbox = with_tiny();
    sandbox.write("p/large", "x".repeat(100));
    sandbox.write("p/small", "x");
    let ask = |path| sandbox.run(&["ask", "-m", "tiny", "--context", "96", "--max-tokens", "1", "-f", path, "--json"]);
    // The tiny vocabulary has a token for each byte.
    let tokens = "File p/small:\n```\nx\n```\n\n".len();
    assert_eq!(ask("p/small").expect(0).json()["files"][0]["tokens"], tokens);
    let largest = format!("Largest: p/large ({} tokens), p/small ({tokens} tokens)", tokens + 99);
    assert_has(&ask("p").expect(1).diagnostic("context-exceeded"), &["holds 96", &largest]);

    let (sandbox, server) = answering(&["Seen."]);
    sandbox.write("book", "word ".repeat(6000));
    let run = sandbox.run(&["ask", "-m", "far", "-f", "book", "--json"]).expect(1);
    assert_has(&run.diagnostic("context-exceeded"), &["about 7,500 tokens", "holds 4,096"]);
    assert!(server.requests().iter().all(|request| request.method == "GET"));
}

#[test]
fn a_glob_that_the_shell_has_expanded_gets_a_warning() {
    let (sandbox, _server) = answering(&["Seen."]);
    ["a.rs", "b.rs"].iter().for_each(|name| drop(sandbox.write(name, "code")));
    let run = sandbox.run(&["ask", "-m", "far", "-f", "a.rs", "b.rs", "Why?", "--json"]).expect(0);
    assert_has(&run.diagnostic("text-dropped"), &["b.rs", "in quotes"]);
    let run = sandbox.run(&["ask", "-m", "far", "-f", "a.rs:1:5:", "Explain", "./a.rs", "--json"]).expect(0);
    assert_eq!(run.json()["diagnostics"], json!([]));
}

#[test]
fn a_document_in_a_pipe_arrives_as_its_text() {
    let (sandbox, server) = answering(&["Seen."]);
    let page = b"<!doctype html><html><script>let x;</script><p>The code is 4711.</p></html>".to_vec();
    for (bytes, format) in
        [(pdf(&["The code is 4711."]), "PDF"), (docx(&["The code is 4711."]), "Word"), (page, "HTML")]
    {
        let run = sandbox.run_with_input(&["ask", "-m", "far", "Code?"], &bytes).expect(0);
        assert_has(&run.stderr, &[&format!("Standard input is a document ({format}")]);
        let sent = last_messages(&server).concat();
        assert!(sent.starts_with("user: Code?\n\n") && sent.contains("The code is 4711.") && sent.len() < 60, "{sent}");
    }
    let run = sandbox.run_with_input(&["ask", "-m", "far", "Code?", "--json"], b"%PDF-1.4\nand no more").expect(1);
    assert_has(&run.diagnostic("input-invalid"), &["standard input", "damaged"]);
    sandbox.run_with_input(&["ask", "-m", "far", "Code?"], b"\xef\xbb\xbf").expect(0);
    assert_eq!(last_messages(&server), ["user: Code?"]);
}

#[test]
fn a_pipe_that_is_named_as_a_file_is_read_once() {
    let (sandbox, server) = answering(&["Seen."]);
    sandbox.write("a.pdf", pdf(&["The code is 4711."]));
    let sconce = sandbox.command(&[]);
    let script = r#"echo piped | "$0" ask -m far -f <(seq 5):2-3 -f - -f <(cat a.pdf) Why?"#;
    let mut bash = Command::new("bash");
    bash.args(["-c", script]).arg(sconce.get_program()).envs(sandbox.env()).current_dir(sandbox.path(""));
    let output = bash.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let sent = last_messages(&server).concat();
    assert_has(
        &sent,
        &[":2-3:\n```\n2\n3\n```\n\nFile standard input:\n```\npiped\n```\n\nFile /", "The code is 4711."],
    );
    assert!(sent.ends_with("```\n\nWhy?"), "{sent}");

    let run = sandbox.run_with_input(&["ask", "-m", "far", "-f", "-", "-f", "/dev/stdin"], b"").expect(1);
    assert_has(&run.stderr, &["read only once"]);
    sandbox.run_with_input(&["ask", "-m", "far", "-f", "-", "--messages", "-"], b"").expect(2);
}

#[test]
fn the_source_of_a_piped_page_can_be_sent() {
    let (sandbox, server) = answering(&["Seen."]);
    let page = "<!doctype html><p class=a>Hello</p>";
    sandbox.run_with_input(&["ask", "-m", "far", "-f", "/dev/stdin:1-"], page.as_bytes()).expect(0);
    assert_has(&last_messages(&server).concat(), &[page]);
    let shell = "<!doctype html><div id=root></div><script src=a.js></script>";
    let run = sandbox.run_with_input(&["ask", "-m", "far"], shell.as_bytes()).expect(0);
    assert_eq!(last_messages(&server), [format!("user: {shell}")]);
    assert_has(&run.stderr, &["its source is sent"]);
}

#[test]
fn the_historys_list_holds_no_escape_from_piped_text() {
    let (sandbox, _server) = answering(&["Seen."]);
    sandbox.run_with_input(&["ask", "-m", "far"], b"\x1b[31merror").expect(0);
    let list = sandbox.run(&["history", "search", "error"]).expect(0).stdout;
    assert!(list.contains("␛[31merror") && !list.contains('\x1b'), "{list:?}");
}
