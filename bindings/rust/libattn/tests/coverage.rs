//! Fails when the header has a function, struct, field or constant that the crates lack.
//!
//! The generated code must match the header, and the safe crate must name all that it declares.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Names that the safe crate has no use for: `version` reports the loaded library.
const UNUSED: [&str; 4] =
    ["ATTN_VERSION", "ATTN_VERSION_MAJOR", "ATTN_VERSION_MINOR", "ATTN_VERSION_PATCH"];

fn path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(relative)
}

fn generated() -> String {
    fs::read_to_string(path("../libattn-sys/src/bindings.rs")).unwrap()
}

fn safe_source() -> String {
    let paths = fs::read_dir(path("src")).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_file()).map(|path| fs::read_to_string(path).unwrap()).collect()
}

/// Every identifier that follows `prefix`.
fn names_after<'a>(text: &'a str, prefix: &str) -> Vec<&'a str> {
    let rests = text.split(prefix).skip(1);
    rests
        .map(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap())
        .collect()
}

/// The text between the braces that follow each `opening`.
fn bodies<'a>(text: &'a str, opening: &str) -> Vec<&'a str> {
    let opening = format!("{opening} {{");
    text.split(&opening).skip(1).map(|rest| rest.split('}').next().unwrap()).collect()
}

#[test]
fn generated_code_matches_the_header() {
    let status = Command::new(path("../../generate")).args(["--check", "rust"]).status().unwrap();
    assert!(status.success(), "run bindings/generate rust");
}

#[test]
fn crate_has_the_version_of_the_header() {
    use libattn_sys::{ATTN_VERSION_MAJOR, ATTN_VERSION_MINOR, ATTN_VERSION_PATCH};
    let header = format!("{ATTN_VERSION_MAJOR}.{ATTN_VERSION_MINOR}.{ATTN_VERSION_PATCH}");
    let (major, minor, patch) = libattn::version();
    assert_eq!(env!("CARGO_PKG_VERSION"), header);
    assert_eq!(format!("{major}.{minor}.{patch}"), header);
}

#[test]
fn every_function_and_constant_is_used() {
    let (generated, source) = (generated(), safe_source());
    let used = names_after(&source, "sys::");
    let mut names = names_after(&generated, "pub fn ");
    names.extend(names_after(&generated, "pub const "));
    assert!(names.contains(&"attn_run") && names.contains(&"ATTN_OK"));
    names.retain(|name| !used.contains(name) && !UNUSED.contains(name));
    assert!(names.is_empty(), "the safe crate lacks {names:?}");
}

/// The compiler demands every field of a literal or pattern that has no `..`.
#[test]
fn every_struct_is_spelt_out() {
    let (generated, source) = (generated(), safe_source());
    let mut names = names_after(&generated, "pub struct ");
    assert!(names.contains(&"attn_run_args"));
    names.retain(|name| {
        let opaque = !bodies(&generated, &format!("pub struct {name}"))[0].contains("pub ");
        let uses = bodies(&source, &format!("sys::{name}"));
        !opaque && uses.iter().all(|body| body.contains("..") || !body.contains("struct_size"))
    });
    assert!(names.is_empty(), "the safe crate does not name every field of {names:?}");
}
