//! Links an installed libattn that pkg-config finds, or else builds the one in this repository.

use std::env;
use std::path::{Path, PathBuf};

/// CMake options that the environment may set, with their defaults.
const OPTIONS: [(&str, &str); 2] = [("ATTN_CUDA", "AUTO"), ("ATTN_CUDA_ARCHITECTURES", "native")];

fn main() {
    // By convention this marks a build that only checks or documents, and links nothing.
    println!("cargo::rerun-if-env-changed=DOCS_RS");
    if env::var_os("DOCS_RS").is_some() {
        return;
    }
    let folder = find_installed().unwrap_or_else(build_bundled);
    // DEP_ATTN_LIB_DIR, for the build script of a program that sets an rpath.
    println!("cargo::metadata=lib_dir={}", folder.display());
}

fn find_installed() -> Option<PathBuf> {
    if cfg!(feature = "bundled") {
        return None;
    }
    pkg_config::Config::new().atleast_version(env!("CARGO_PKG_VERSION")).probe("attn").ok()?;
    pkg_config::get_variable("attn", "libdir").ok().map(PathBuf::from)
}

fn build_bundled() -> PathBuf {
    let root = Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap()).join("../../..");
    assert!(
        root.join("include/attn/attn.h").exists(),
        "this copy of libattn-sys has no libattn source around it: install libattn, add the \
         folder of attn.pc to PKG_CONFIG_PATH, and leave the `bundled` feature off"
    );
    for input in ["CMakeLists.txt", "cmake", "include", "kernels", "src"] {
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }

    let mut config = cmake::Config::new(&root);
    config
        .profile("Release")
        .define("CMAKE_INSTALL_LIBDIR", "lib")
        .define("ATTN_BUILD_CLI", "OFF")
        .define("ATTN_BUILD_EXAMPLES", "OFF")
        .define("ATTN_BUILD_TESTS", "OFF");
    for (name, default) in OPTIONS {
        println!("cargo::rerun-if-env-changed={name}");
        config.define(name, env::var(name).as_deref().unwrap_or(default));
    }

    let folder = config.build().join("lib");
    println!("cargo::rustc-link-search=native={}", folder.display());
    println!("cargo::rustc-link-lib=dylib=attn");
    folder
}
