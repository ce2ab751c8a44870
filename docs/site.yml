# Zensical's settings for the site that `make docs` builds (see scripts/manual).
site_name: Rescind

# Every page under docs/ must be here. A page's title is its first heading.
nav:
  - index.md
  - getting-started.md
  - Concepts:
      - concepts/how-it-works.md
      - concepts/intents-and-runs.md
      - concepts/operations.md
      - concepts/receipts.md
      - concepts/guarantees.md
      - concepts/tasks.md
      - concepts/values.md
      - concepts/architecture.md
      - concepts/connections.md
      - concepts/glossary.md
  - Guides:
      - guides/add-a-stop-button.md
      - guides/make-a-payment-safe-to-retry.md
      - guides/change-course.md
      - guides/require-approval.md
      - guides/undo-what-was-done.md
      - guides/run-tasks-on-workers.md
      - guides/stop-many-intents.md
      - guides/find-out-what-happened.md
      - guides/keep-credentials-from-workers.md
      - guides/test-a-stop.md
      - guides/use-the-console.md
      - guides/use-the-command-line.md
      - guides/call-over-http.md
      - guides/avoid-stale-writes.md
      - guides/finish-an-intent.md
      - guides/limit-spending.md
      - guides/reuse-work.md
      - guides/wait-for-an-answer.md
  - Integrations:
      - integrations/tool-calls.md
      - integrations/pydantic-ai.md
      - integrations/langchain.md
      - integrations/openai-agents.md
      - integrations/mcp.md
      - integrations/a2a.md
      - integrations/celery-and-temporal.md
      - integrations/http-services.md
      - integrations/sql.md
      - integrations/git.md
      - integrations/sub-agents.md
  - Deployment:
      - deployment/install.md
      - deployment/operate.md
      - deployment/redis.md
      - deployment/nats.md
      - deployment/security.md
      - deployment/recovery.md
      - deployment/retention.md
      - deployment/telemetry.md
  - Reference:
      - reference/sdk.md
      - reference/command-line.md
      - reference/http-api.md
      - reference/limits.md
      - reference/refusals.md
      - reference/events.md
      - reference/policy-file.md
      - reference/formats.md
      - reference/exit-codes.md
      - reference/history-formats.md
      - reference/http-conventions.md
      - reference/list-files.md
      - reference/long-running-commands.md
      - reference/seal-protocol.md
      - reference/subprocesses.md
      - reference/testing.md
      - reference/token-file.md
  - Evidence:
      - evidence/benchmarks.md
      - evidence/chaos.md
      - evidence/frameworks.md
      - evidence/scale.md
      - evidence/alternatives.md

# Links end in .html, so the site can be read from a folder, without a server.
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

# Pages keep to what a Git host shows too. The generated ones also set their anchors, with attr_list.
markdown_extensions:
  - attr_list
  - tables
  - pymdownx.highlight
  - pymdownx.magiclink
  - pymdownx.superfences:
      custom_fences: [{ name: mermaid, class: mermaid }]
  - toc:
      permalink: true
      slugify: { object: pymdownx.slugs.slugify, kwds: { case: lower } }
