//! Links an installed libattn that pkg-config finds, or else builds the one in this repository.

use std::env;
use std::path::{Path, PathBuf};

/// CMake options that the environment may set, with their defaults.
const OPTIONS: [(&str, &str); 3] =
    [("ATTN_CUDA", "AUTO"), ("ATTN_CUDA_ARCHITECTURES", "native"), ("ATTN_FLATBUFFERS", "ON")];

fn main() {
    // By convention this marks a build that only checks or documents, and links nothing.
    println!("cargo::rerun-if-env-changed=DOCS_RS");
    if env::var_os("DOCS_RS").is_some() {
        return;
    }
    let folder = find_installed().unwrap_or_else(build_bundled);
    println!("cargo::rustc-link-search=native={}", folder.display());
    let has = |file| folder.join(file).exists();
    // The module for AMD cards is looked for beside the file that holds libattn.
    if cfg!(feature = "shared") || has("libattn_hip.so") || !has("libattn_static.a") {
        println!("cargo::rustc-link-lib=dylib=attn");
    } else {
        // All else that it needs is in the C library, which Rust links.
        println!("cargo::rustc-link-lib=static=attn_static");
    }
    // DEP_ATTN_LIB_DIR, for the build script of a program that sets an rpath.
    println!("cargo::metadata=lib_dir={}", folder.display());
}

fn find_installed() -> Option<PathBuf> {
    if cfg!(feature = "bundled") {
        return None;
    }
    let mut config = pkg_config::Config::new();
    config.cargo_metadata(false).atleast_version(env!("CARGO_PKG_VERSION")).probe("attn").ok()?;
    let folder = PathBuf::from(pkg_config::get_variable("attn", "libdir").ok()?);
    // A program holds a copy of the static library, so a new install has to reach it.
    println!("cargo::rerun-if-changed={}", folder.join("libattn.so").display());
    Some(folder)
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

    config.build().join("lib")
}
