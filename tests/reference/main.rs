//! Holds the real binary to the tiny checkpoints in `cases/`. README.md describes them.

mod check;
mod pictures;

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use check::{Expected, Target, check};
use sconce_assemble as assemble;
use serde::Deserialize;

/// A case's folder, and what it expects.
type Case = (PathBuf, Expected);

fn cases_in(folder: &Path, pattern: &str) -> Vec<Case> {
    let folders = assemble::files(folder, pattern).into_iter().filter(|path| path.is_dir());
    folders.map(|folder| (folder.clone(), Expected::of(folder.to_str().unwrap()))).collect()
}

fn assert_group_holds(group: &str) {
    let mut cases = cases_in(&assemble::cases(), "*");
    cases.retain(|(_, expected)| expected.group == group);
    assert_all_hold(&Target::of_this_build(), &cases, 1);
}

/// Runs `jobs` cases at once, and prints the first fault of each case that fails.
fn assert_all_hold(target: &Target, cases: &[Case], jobs: usize) {
    assert!(!cases.is_empty(), "no case was chosen");
    let waiting = Mutex::new(cases.iter());
    let next = || waiting.lock().unwrap().next();
    let holds = |(folder, expected): &&Case| {
        let verdict = check(target, folder.to_str().unwrap(), expected);
        verdict.inspect_err(|fault| println!("{}: {fault}", folder.file_name().unwrap().display())).is_ok()
    };
    let held: usize = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..jobs).map(|_| scope.spawn(|| std::iter::from_fn(next).filter(holds).count())).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    println!("{held} of {} cases hold", cases.len());
    assert_eq!(held, cases.len(), "some cases fail");
}

/// What `check.py` was asked to run.
#[derive(Deserialize)]
struct Selection {
    #[serde(flatten)]
    target: Target,
    cases: PathBuf,
    /// No groups means all of them.
    groups: Vec<String>,
    only: String,
    jobs: usize,
}

#[test]
#[ignore = "check.py runs it, with a binary and cases of the user's choice"]
fn selected_cases_hold() {
    let selection = std::env::var("SCONCE_TEST_CASES").expect("check.py sets SCONCE_TEST_CASES");
    let Selection { target, cases: folder, groups, only, jobs } = serde_json::from_str(&selection).unwrap();
    let all = cases_in(&folder, "*");
    for group in &groups {
        assert!(all.iter().any(|(_, expected)| expected.group == *group), "no case is in {group}");
    }
    let mut cases = cases_in(&folder, &only);
    cases.retain(|(_, expected)| groups.is_empty() || groups.contains(&expected.group));
    assert_all_hold(&target, &cases, jobs);
}

#[test]
fn dense_cases_hold() {
    assert_group_holds("dense");
}

#[test]
fn moe_cases_hold() {
    assert_group_holds("moe");
}

#[test]
fn quant_cases_hold() {
    assert_group_holds("quant");
}

#[test]
fn grouped_int4_cases_hold() {
    assert_group_holds("grouped-int4");
}

#[test]
fn siblings_cases_hold() {
    assert_group_holds("siblings");
}

#[test]
fn hybrids_cases_hold() {
    assert_group_holds("hybrids");
}

#[test]
fn gguf_cases_hold() {
    assert_group_holds("gguf");
}

#[test]
fn guards_cases_hold() {
    assert_group_holds("guards");
}

#[test]
fn newer_cases_hold() {
    assert_group_holds("newer");
}

#[test]
fn vision_cases_hold() {
    let cases = cases_in(&assemble::cases().with_file_name("vision"), "*");
    assert_all_hold(&Target::of_this_build(), &cases, 1);
}

#[test]
fn one_wrong_pixel_or_token_fails_a_vision_case() {
    let (target, case) = (Target::of_this_build(), assemble::vision_case("idefics3"));
    let mut expected = Expected::of(&case);
    expected.tokens[30] += 1;
    let fault = check(&target, &case, &expected).unwrap_err();
    assert!(fault.contains("tokens differ from position 30"), "{fault}");
    expected.views.swap(1, 2);
    let fault = check(&target, &case, &expected).unwrap_err();
    assert!(fault.starts_with("view 1 is"), "{fault}");
}

#[test]
fn every_group_has_a_test() {
    let tested = ["dense", "moe", "quant", "grouped-int4", "gguf", "guards", "newer", "siblings", "hybrids"];
    for (case, expected) in cases_in(&assemble::cases(), "*") {
        assert!(tested.contains(&expected.group.as_str()), "no test runs {case:?}, of the group {}", expected.group);
    }
}

#[test]
fn one_wrong_number_fails_a_case() {
    let mut expected = Expected::of("llama");
    expected.logprobs.as_mut().unwrap()[20] += 0.003;
    let fault = check(&Target::of_this_build(), "llama", &expected).unwrap_err();
    assert!(fault.ends_with("first at position 20"), "{fault}");
}

#[test]
fn an_unexpected_warning_fails_a_case() {
    let expected = Expected { diagnostics: Vec::new(), ..Expected::of("tensor-unused") };
    let fault = check(&Target::of_this_build(), "tensor-unused", &expected).unwrap_err();
    assert!(fault.contains("unexpected tensor-unused"), "{fault}");
}
