use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use sconce_engine::Control;
use sconce_session::{Gathered, Range};
use tempfile::TempDir;

use super::*;

const PAGE: &str = "<!doctype html><html><body><p>Hello</p></body></html>";

/// A temporary folder. Its methods take and give paths from its root.
pub struct Tree(TempDir);

impl Tree {
    /// Each file holds its own name.
    pub fn of(names: &str) -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        names.split_whitespace().for_each(|name| tree.write(name, name));
        tree
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.root().display())
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        crate::files::create_parent(self.path(name).as_ref()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    fn gather(&self, typed: &str) -> Result<Gathered, String> {
        let typed: Vec<String> = typed.split(' ').map(|name| self.path(name)).collect();
        gather(&typed, &Control::default()).map_err(|error| self.relative(&error))
    }

    fn relative(&self, text: &str) -> String {
        let short = names::Names::new().short(self.root());
        text.replace(&self.path(""), "").replace(&format!("{short}/"), "")
    }

    fn taken(&self, typed: &str) -> String {
        let labels: Vec<String> = self.gather(typed).unwrap().files.iter().map(|file| file.label()).collect();
        self.relative(&labels.join(" "))
    }

    fn left_out(&self, typed: &str) -> Vec<String> {
        let left_out = self.gather(typed).unwrap().left_out;
        left_out.iter().map(|entry| format!("{}: {}", self.relative(&entry.name), entry.reason)).collect()
    }

    fn text(&self, typed: &str) -> String {
        self.gather(typed).unwrap().files.remove(0).text
    }
}

#[test]
fn a_range_takes_those_lines() {
    let tree = Tree::of("odd:2");
    tree.write("a", "one\r\ntwo\r\nthree\r\n");
    for (typed, text) in [("a:2", "two\n"), ("a:1-2", "one\ntwo\n"), ("a:2-", "two\nthree\n"), ("a:3:14", "three\n")] {
        assert_eq!(tree.text(typed), text, "{typed}");
    }
    assert_eq!(tree.text("odd:2"), "odd:2");
    assert_eq!(tree.gather("a:2-").unwrap().files[0].range, Some(Range { first: 2, last: None }));
    assert!(tree.gather("a:2-9").unwrap().warnings[0].contains("only 3 lines"));
}

#[test]
fn what_cannot_be_attached_is_refused_with_its_cause() {
    let tree = Tree::of("a src/b hidden/.c");
    fs::create_dir(tree.path("none")).unwrap();
    for (typed, cause) in [
        ("a absent", "absent cannot be attached: No such file"),
        ("a:0", "counted from 1"),
        ("a:3-2", "ends before it starts"),
        ("a:7", "only 1 line"),
        ("a:x", "written as :10-20"),
        ("src:1", "this is a folder"),
        ("*:1", "this is a glob"),
        ("a *.rs", "*.rs cannot be attached: no file matches it."),
        ("[z-a]", "no valid glob"),
        ("{a,b}{a,b}{a,b}{a,b}{a,b}{a,b}{a,b}{a,b}{a,b}", "more than 256"),
        ("none", "an empty folder"),
        ("hidden", "everything in it is left out (hidden: 1)"),
    ] {
        let error = tree.gather(typed).unwrap_err();
        assert!(error.contains(cause), "{typed}: {error}");
    }
    assert!(gather(&["/".to_owned()], &Control::default()).unwrap_err().contains("whole file system"));
}

/// The expected files are those of bash with `globstar`, with a folder standing for its files.
#[test]
fn globs_match_as_in_a_shell() {
    let tree = Tree::of("a.rs b.md .c.rs src/d.rs src/e/f.rs src/e/g.md tests/h.rs .ci/i.yml app/[id]/j.ts app/i/k.ts");
    for (glob, expected) in [
        ("*.rs", "a.rs"),
        ("**/*.rs", "a.rs src/d.rs src/e/f.rs tests/h.rs"),
        ("*/*.rs", "src/d.rs tests/h.rs"),
        ("{src/e,tests}/*.{rs,md}", "src/e/f.rs src/e/g.md tests/h.rs"),
        ("[!a].??", "b.md"),
        ("src/*", "src/d.rs src/e/f.rs src/e/g.md"),
        ("src/*/", "src/e/f.rs src/e/g.md"),
        (".*.rs", ".c.rs"),
        (".ci/**/*.yml", ".ci/i.yml"),
    ] {
        assert_eq!(tree.taken(glob), expected, "{glob}");
    }
    assert_eq!(tree.taken("app/[id]/*.ts"), "app/[id]/j.ts");
    assert_eq!(tree.left_out("**/*.rs"), [".c.rs: hidden", ".ci/: hidden"]);
    assert_eq!(tree.left_out("{src,tests}/**/*.rs"), [""; 0]);
}

#[test]
fn each_file_comes_once_in_the_order_typed() {
    let tree = Tree::of("z src/b src/a src/.env");
    assert_eq!(tree.taken("z src src/../z src/* z:1 z:1"), "z src/a src/b z:1");
    let groups: Vec<_> = tree.gather("z src").unwrap().files.into_iter().map(|file| file.group).collect();
    assert_eq!(groups, [None, Some(tree.path("src")), Some(tree.path("src"))]);
    assert_eq!(tree.taken("src src/.env"), "src/a src/b src/.env");
    assert_eq!(tree.left_out("src src/.env"), [""; 0]);
}

#[test]
fn a_folder_lists_all_that_it_leaves_out() {
    let tree = Tree::of("outside p/a.txt p/.env p/.cache/x p/id_rsa p/build/out p/sub/b.txt");
    tree.write(".gitignore", "build/");
    tree.write("p/data.bin", b"a\0b");
    tree.write("p/empty", "");
    tree.write("p/latin.txt", b"caf\xe9");
    tree.write("p/deploy.txt", format!("-----BEGIN PRIVATE KEY-----\n{}", "MIIE".repeat(16)));
    assert!(Command::new("mkfifo").arg(tree.path("p/pipe")).status().unwrap().success());
    for (link, target) in
        [("l1", "../outside"), ("l2", ".env"), ("l3", "build/out"), ("l4", "gone"), ("l5", "."), ("l6", "sub/b.txt")]
    {
        symlink(target, tree.path(&format!("p/{link}"))).unwrap();
    }
    assert_eq!(tree.taken("p"), "p/a.txt p/sub/b.txt");
    let expected = [
        "p/.cache/: hidden",
        "p/.env: hidden",
        "p/build/: ignored by git",
        "p/data.bin: binary",
        "p/deploy.txt: credentials",
        "p/empty: empty",
        "p/id_rsa: credentials",
        "p/l1: link that leads outside",
        "p/l2: hidden",
        "p/l3: ignored by git",
        "p/l4: broken link",
        "p/l5/: link to a folder",
        "p/l6: link to an attached file",
        "p/latin.txt: not UTF-8",
        "p/pipe: special file",
    ];
    assert_eq!(tree.left_out("p"), expected);
    assert_eq!(tree.taken("p/l?"), "p/l6");
    assert_eq!(tree.left_out("p/{.e*,a.txt}"), ["p/.env: credentials"]);
    assert_eq!(tree.taken("p/deploy.txt p/l1 p/build"), "p/deploy.txt p/l1 p/build/out");
}

/// The expected files are those of `git ls-files --others --exclude-standard`, less the hidden ones.
#[test]
fn ignore_rules_are_those_of_git() {
    let tree = Tree::of(
        "r/a.log r/keep.log r/top r/mine r/s/top r/s/b.log r/s/c.txt r/s/gen/d r/s/{x,y} r/s/x r/s/deep/e.txt r/s/deep/f.log",
    );
    tree.write(".gitignore", "*");
    tree.write("r/.git/info/exclude", "mine");
    tree.write("r/.gitignore", "*.log\n!keep.log\n/top\ns/gen/\n{x,y}\n/s/deep/*.txt\n");
    tree.write("r/s/deep/.gitignore", "!f.log");
    assert_eq!(tree.taken("r"), "r/keep.log r/s/c.txt r/s/deep/f.log r/s/top r/s/x");
    assert_eq!(tree.taken("r/s"), "r/s/c.txt r/s/deep/f.log r/s/top r/s/x");
}

#[test]
fn a_gitignore_holds_however_it_was_saved() {
    let tree = Tree::of("a private");
    let utf16: Vec<u8> = "\u{feff}private\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [&b"\xef\xbb\xbfprivate\r\n"[..], b"# caf\xe9\nprivate  ", &utf16] {
        tree.write(".gitignore", saved);
        assert_eq!(tree.taken("."), "a", "{saved:?}");
    }
}

#[test]
fn html_is_source_in_a_project_and_text_elsewhere() {
    let tree = Tree::of("site/style.css saved/page_files/x.js saved/plot.py repo/.git/HEAD");
    for name in ["site/index.html", "saved/page.html", "repo/index.html", "notes/page.html"] {
        tree.write(name, PAGE);
    }
    for typed in ["site", "repo/*.html", "site/index.html:1-"] {
        assert_eq!(tree.text(typed), PAGE, "{typed}");
        let file = tree.gather(typed).unwrap().files.remove(0);
        assert_eq!(reread(&file, &Control::default()), Ok(file));
    }
    for typed in ["site/index.html", "saved", "notes"] {
        assert_eq!(tree.text(typed).trim(), "Hello", "{typed}");
    }
    assert_eq!(tree.left_out("saved"), ["saved/page_files/: part of a saved page"]);
}

#[test]
fn too_much_text_is_refused_with_what_is_largest() {
    let tree = Tree::of("p/small");
    for (name, megabytes) in [("p/logs/a", 3), ("p/logs/b", 3), ("p/data.csv", 4), ("q/huge", 9), ("q/fits", 1)] {
        tree.write(name, "x".repeat(megabytes * 1_000_000));
    }
    let expected = "p cannot be attached: the text is over the limit of 8 MB. \
                    Largest: p/logs/ (6 MB), p/data.csv (4 MB), p/small (1 kB).";
    assert_eq!(tree.gather("p").unwrap_err(), expected);
    assert!(tree.gather("p/logs p/data.csv:1").unwrap_err().contains("over the limit of 8 MB"));
    assert_eq!(tree.left_out("q"), ["q/huge: too large"]);
}

#[test]
fn a_file_is_read_again_with_its_range() {
    let tree = Tree::of("");
    tree.write("a", "one\ntwo\n");
    let mut old = tree.gather("a:2").unwrap().files.remove(0);
    old.tokens = Some(1);
    assert_eq!(reread(&old, &Control::default()).unwrap().tokens, Some(1));
    tree.write("a", "one\nnew\nthree\n");
    let new = reread(&old, &Control::default()).unwrap();
    assert_eq!((new.text.as_str(), new.tokens, new.label()), ("new\n", None, old.label()));
    fs::remove_file(tree.path("a")).unwrap();
    assert!(reread(&old, &Control::default()).unwrap_err().contains("No such file"));
}

#[test]
fn a_mention_exists_if_it_names_anything() {
    let tree = Tree::of("src/a.rs .git/HEAD");
    ["src", "src/a.rs", "src/a.rs:9-1", "**/*.rs"].iter().for_each(|it| assert!(exists(&tree.path(it)), "{it}"));
    ["a.rs", "b:1", "**/*.md", "[", "{x}"].iter().for_each(|it| assert!(!exists(&tree.path(it)), "{it}"));
    assert!(!exists("") && !exists(":1"));
}

#[test]
fn cancelled_work_gives_no_part_of_a_folder() {
    let tree = Tree::of("a b");
    let control = Control::default();
    control.cancel();
    assert_eq!(gather(&[tree.path("")], &control), Err(CANCELLED.to_owned()));
}
