# build.sh stages the files and defines the macros.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w9.zstdio
%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm

Name: %{package_name}
Version: %{release_version}
Release: 1%{?dist}
Summary: %{summary_text}
License: Unspecified
AutoReqProv: no
Requires: %{needs}

%description
%{summary_text}.

%install
mkdir -p %{buildroot}
cp -al %{staged}/. %{buildroot}

%post -f %{scripts}/after-install.sh

%preun -f %{scripts}/before-removal.sh

%files -f %{scripts}/rpm-files
