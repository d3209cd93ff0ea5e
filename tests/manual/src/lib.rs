//! The manual's Rust samples, as doctests. Those marked `no_run` need a cluster or a GPU, and are only compiled.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {
        /// The pages whose commands are tested. The sample of `docs/mpi.md` needs an MPI to compile, so it is with the
        /// conformance suite.
        pub const PAGES: &[&str] = &[$($path,)* "docs/mpi.md"];
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../../", $path))]
            mod $name {}
        )*
    };
}

// The commands of docs/bloom.md need sequence files, so the command's own tests run them.
pages! {
    readme: "README.md",
    architecture: "docs/architecture.md",
    clusters: "docs/clusters.md",
    collectives: "docs/collectives.md",
    communicators: "docs/communicators.md",
    configuration: "docs/configuration.md",
    embedding: "docs/embedding.md",
    filter_format: "docs/filter-format.md",
    filters: "docs/filters.md",
    from_mpi: "docs/from-mpi.md",
    getting_started: "docs/getting-started.md",
    gpu: "docs/gpu.md",
    launcher: "docs/launcher.md",
    messages: "docs/messages.md",
    numeric: "docs/numeric.md",
    operating: "docs/operating.md",
    performance: "docs/performance.md",
    shuffle: "docs/shuffle.md",
    simulation: "docs/simulation.md",
}
