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
      - concepts/conversations.md
      - concepts/tasks.md
      - concepts/values.md
      - concepts/connections.md
      - concepts/glossary.md
  - Guides:
      - guides/add-a-stop-button.md
      - guides/make-a-chat-stoppable.md
      - guides/stop-any-command.md
      - guides/stop-a-coding-agent.md
      - guides/make-a-payment-safe-to-retry.md
      - guides/test-a-stop.md
      - guides/change-course.md
      - guides/reuse-work.md
      - guides/avoid-stale-writes.md
      - guides/undo-what-was-done.md
      - guides/give-a-plain-receipt.md
      - guides/run-tasks-on-workers.md
      - guides/wait-for-an-answer.md
      - guides/finish-an-intent.md
      - guides/observe-before-you-enforce.md
      - guides/require-approval.md
      - guides/get-notified.md
      - guides/limit-spending.md
      - guides/keep-credentials-from-workers.md
      - guides/use-the-console.md
      - guides/use-the-command-line.md
      - guides/stop-many-intents.md
      - guides/find-out-what-happened.md
      - guides/follow-every-event.md
      - guides/erase-personal-data.md
      - guides/call-over-http.md
      - guides/typescript.md
  - Integrations:
      - integrations/tool-calls.md
      - integrations/pydantic-ai.md
      - integrations/langchain.md
      - integrations/openai-agents.md
      - integrations/vercel-ai-sdk.md
      - integrations/after-a-stop.md
      - integrations/streaming.md
      - integrations/sub-agents.md
      - integrations/claude-code.md
      - integrations/opencode.md
      - integrations/mcp.md
      - integrations/a2a.md
      - integrations/celery-and-temporal.md
      - integrations/http-services.md
      - integrations/sql.md
      - integrations/git.md
  - Deployment:
      - deployment/install.md
      - deployment/redis.md
      - deployment/nats.md
      - deployment/security.md
      - deployment/operate.md
      - deployment/telemetry.md
      - deployment/recovery.md
      - deployment/retention.md
  - Reference:
      - reference/sdk.md
      - reference/refusals.md
      - reference/events.md
      - reference/webhooks.md
      - reference/limits.md
      - reference/subprocesses.md
      - reference/testing.md
      - reference/command-line.md
      - reference/long-running-commands.md
      - reference/exit-codes.md
      - reference/http-api.md
      - reference/http-conventions.md
      - reference/seal-protocol.md
      - reference/policy-file.md
      - reference/token-file.md
      - reference/list-files.md
      - reference/history-formats.md
      - reference/formats.md
  - Evidence:
      - evidence/alternatives.md
      - evidence/frameworks.md
      - evidence/benchmarks.md
      - evidence/scale.md
      - evidence/chaos.md
  - Architecture:
      - concepts/architecture.md
      - architecture/store.md
      - architecture/gate.md
      - architecture/journal.md
      - architecture/reconciler.md
      - architecture/task-queue.md
      - architecture/load.md
      - architecture/choices.md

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
  - sane_lists
  - tables
  - pymdownx.highlight
  - pymdownx.magiclink
  - pymdownx.superfences:
      custom_fences: [{ name: mermaid, class: mermaid }]
  - toc:
      permalink: true
      slugify: { object: pymdownx.slugs.slugify, kwds: { case: lower } }
